# A Policy subclass: policy._target_=file.py:Class +policy.argument=value.
_target_: ???
