import sys

from thinwire.cli.main import main

sys.exit(main())
