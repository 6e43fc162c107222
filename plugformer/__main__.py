from plugformer.cli.main import main

raise SystemExit(main())
