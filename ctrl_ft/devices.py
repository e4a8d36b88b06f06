"""Show the GPUs that can be used, or explain why there are none."""

import sys

from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.settings.options import Options


def _run(values: Values) -> None:
    from ctrl_ft import api

    found = api.devices()
    if values.get("json"):
        print_json(found)
        return
    cpu = found["cpu"]
    memory = f"{cpu['free_bytes'] / 1e9:.1f} GB free"
    print(f"CPU: {cpu['cores']} cores, {memory}, fast in {', '.join(cpu['fast_precisions'])}")
    for number, gpu in enumerate(found["gpus"]):
        memory = f"{gpu['free_bytes'] / 1e9:.1f} of {gpu['total_bytes'] / 1e9:.1f} GB free"
        print(f"GPU {number}: {gpu['name']}, {memory}, fast in {', '.join(gpu['fast_precisions'])}")
        if gpu["note"]:
            print(f"  {gpu['note']}")
    print("TensorFlow can use a GPU." if found["gpu_usable"] else f"No GPU can be used. {found['reason']}")


main = Command(__doc__, Options, _run, JSON)

if __name__ == "__main__":
    sys.exit(main())
