# A function or a Triton kernel: verifier.fn=file.py:name. A Verifier subclass: verifier._target_=file.py:Class.
_target_: specloop.FunctionVerifier
fn: null
