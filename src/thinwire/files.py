"""Files and folders that a kill, a full disk or a second job cannot spoil. None needs torch."""

from thinwire.basics.files import replacing
from thinwire.basics.run_folders import lock_folder, move_aside, open_run_folder

__all__ = ["lock_folder", "move_aside", "open_run_folder", "replacing"]
