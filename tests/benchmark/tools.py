"""Stand-ins for the programs of a GPU machine."""


def stand_in_sanitizer(folder, script):
    path = folder / "compute-sanitizer"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
