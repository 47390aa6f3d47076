"""Prints the stack traces of a live Python process as JSON. Its argument is the pid.

This is a separate program, so that the supervisor survives a crash or hang in pystack.
"""

import json
import sys


def main(pid: int) -> None:
    from pystack.engine import NativeReportingMode, get_process_threads

    threads = get_process_threads(pid, native_mode=NativeReportingMode.ALL)
    described = [
        {
            "native": [(frame.library, frame.symbol) for frame in thread.native_frames][::-1],
            "python": [
                (frame.code.filename, str(frame.code.location.lineno), frame.code.scope)
                for frame in thread.frames
            ][::-1],
        }
        for thread in sorted(threads, key=lambda thread: (thread.tid != pid, not thread.frame))
    ]
    json.dump(described, sys.stdout)


if __name__ == "__main__":
    main(int(sys.argv[1]))
