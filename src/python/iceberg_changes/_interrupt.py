"""Ctrl-C while another library reads an Arrow stream.

The stream can only fail with a text, of which that library makes an exception of its own. A pending signal would come
too late for `except KeyboardInterrupt`, since Python looks for none while it unwinds. It does call a trace function.
"""

import _thread
import sys
from typing import NoReturn


def raise_on_return() -> None:
    """Raises `KeyboardInterrupt` in place of what the native call that is under way returns or raises."""
    caller = sys._getframe().f_back
    # A debugger keeps its own trace function.
    if caller is None or sys.gettrace() is not None:
        _thread.interrupt_main()
        return
    caller.f_trace = _interrupt
    sys.settrace(lambda *_: None)


def _interrupt(*_: object) -> NoReturn:
    """Python turns tracing off when it raises."""
    raise KeyboardInterrupt
