from ripstop.cli import main

raise SystemExit(main())
