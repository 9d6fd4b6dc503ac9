from valuerl.cli.main import main

raise SystemExit(main())
