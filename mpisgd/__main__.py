from mpisgd.cli.main import main

raise SystemExit(main())
