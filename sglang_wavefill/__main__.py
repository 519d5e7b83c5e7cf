import sys

from sglang_wavefill.cli.main import main

sys.exit(main())
