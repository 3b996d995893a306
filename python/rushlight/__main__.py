"""`python -m rushlight`"""

import sys

from ._cli import main

sys.exit(main())
