"""Call `MODULE.FUNCTION` with a JSON list of arguments, and print its result as JSON."""

import importlib
import json
import sys

if __name__ == "__main__":
    module_name, function_name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"benchmarks.probes.{module_name}"), function_name)
    result = function(*json.loads(sys.argv[2]))
    print(f"\nprobe result: {json.dumps(result, default=float)}", flush=True)
