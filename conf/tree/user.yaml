# A TreeShape subclass: tree._target_=file.py:Class +tree.argument=value.
_target_: ???
