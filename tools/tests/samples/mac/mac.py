import _mac

assert _mac.answer == 42
