"""`strop devices`: the OpenCL devices that the gpu backend can use."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from strop.backends import gpu
from strop.backends.gpu.backend import record_for
from strop.backends.gpu.devices import choose_device
from strop.cli.options import JsonOption
from strop.cli.output import print_json, print_table, progress_bar, size_text


def command(
    device: Annotated[str | None, Option("--device", metavar="NAME", help="Which one, by number or name.")] = None,
    tune: Annotated[bool, Option("--tune", help="Time kernels on the device, and keep the best settings.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List OpenCL devices, with the settings of their kernels. A star marks the one that would be used."""
    chosen = choose_device(device)
    if tune:
        with progress_bar(f"Tuning device {chosen.index}") as progress:
            gpu.tune(chosen.index, progress)
    records = {each: asdict(record_for(each)) for each in gpu.list_devices()}
    if as_json:
        print_json([{**asdict(each), "chosen": each == chosen, "record": record} for each, record in records.items()])
        return
    rows = []
    for each, record in records.items():
        number, driver = f"{each.index}{' *' * (each == chosen)}", f"{each.platform} {each.driver}"
        settings = ", ".join(f"{name} {setting}" for name, setting in record.items())
        rows.append((number, each.name, each.kind, driver, size_text(each.memory), settings))
    print_table(("device", "name", "kind", "driver", "memory", "kernels"), rows)
