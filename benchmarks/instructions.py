"""Instructions per inference on emulated Arm cores: a proxy for speed, where there is no Arm hardware to time.

python -m benchmarks.instructions [MODEL...] [--core cortex-a53] [--peers] [--kernels]
"""

import argparse
import bisect
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import strop
from benchmarks import emulated, zoo

MOBILENETS = ("mobilenet_v1_0.25_224", "mobilenet_v2_1.0_224")
TARGETS = {"cortex-a53": "neon", "cortex-a76": "neon-dot", "max": "neon-i8mm"}
# LLVM has no model of the Cortex-A76's own pipes; the Neoverse N1 is the same core, made for servers.
MCA_CORES = {"cortex-a53": "cortex-a53", "cortex-a76": "neoverse-n1", "max": "neoverse-v1"}
_MULTIPLIES = re.compile(r"^\s*(fmla|[su]dot|[su]mlal2?|[su]mull2?|u?s?mmla)\s")
_TOOLS = "aarch64-linux-gnu-"

Blocks = Counter[tuple[int, int]]
"""How often each (address, length) ran."""

_PEERS = {
    "LiteRT": """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(model_path=path, num_threads=1)
interpreter.allocate_tensors()
infer = interpreter.invoke
""",
    "Arm NN": """
import pyarmnn as ann
parser, runtime = ann.ITfLiteParser(), ann.IRuntime(ann.CreationOptions())
network = parser.CreateNetworkFromBinaryFile(path)
source = parser.GetNetworkInputBindingInfo(0, parser.GetSubgraphInputTensorNames(0)[0])
result = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])
optimized, _ = ann.Optimize(network, [ann.BackendId("CpuAcc")], runtime.GetDeviceSpec(), ann.OptimizerOptions())
number, _ = runtime.LoadNetwork(optimized)
dtype = np.float32 if source[1].GetDataType() == ann.DataType_Float32 else np.uint8
inputs = ann.make_input_tensors([source], [np.zeros(source[1].GetNumElements(), dtype)])
outputs = ann.make_output_tensors([result])
infer = lambda: runtime.EnqueueWorkload(number, inputs, outputs)
""",
}


def _output(*command: object, text: str | None = None) -> str:
    return subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=True).stdout


def build_plugin(folder: Path) -> str:
    major = int(re.search(r"version (\d+)", _output("qemu-aarch64", "--version"))[1])
    source, plugin = Path(__file__).with_name("count_blocks.c"), folder / "count_blocks.so"
    _output("cc", "-O2", "-shared", "-fPIC", f"-DINTERFACE={1 if major < 9 else 2}", source, "-o", plugin)
    return str(plugin)


def per_inference(command: Sequence[object]) -> Blocks:
    """What two more inferences add, halved, which leaves out loading and the first call. The count goes last."""
    blocks: Blocks = Counter()
    for runs, weight in ((2, -0.5), (4, 0.5)):
        report = subprocess.run([*map(str, command), str(runs)], capture_output=True, text=True, check=True).stderr
        for address, length, count in re.findall(r"^block (\d+) (\d+) (\d+)$", report, re.MULTILINE):
            blocks[int(address), int(length)] += weight * int(count)
    return blocks


def total(blocks: Blocks) -> int:
    return round(sum(length * count for (_, length), count in blocks.items()))


def count_strop(model: Path | strop.Graph, core: str, plugin: str, folder: Path, precision: str = "float32") -> Blocks:
    """Leaves the program in `folder`."""
    strop.export(model, folder, target=TARGETS[core], name="model", precision=precision)
    _output(f"{_TOOLS}gcc", "-O2", "-static", folder / "main.c", folder / "model.o", "-o", folder / "program")
    return per_inference(["qemu-aarch64", "-cpu", core, "-plugin", plugin, folder / "program", "-n"])


def count_peer(peer: str, path: Path, core: str, plugin: str) -> int | None:
    """None if the peer cannot run the model."""
    script = f"import sys, numpy as np\npath = sys.argv[1]\n{_PEERS[peer]}\nfor _ in range(int(sys.argv[2])): infer()"
    command = emulated.python(emulated.system_root(peers=True), core, "-plugin", plugin)
    try:
        return total(per_inference([*command, "-B", "-c", script, path]))
    except subprocess.CalledProcessError as error:
        said = [line for line in error.stderr.splitlines() if not line.startswith("block ")]
        print(f"{peer} cannot run {path.name}: {said[-1] if said else error.returncode}", file=sys.stderr)
        return None


def _cycles(mca: str, core: str, lines: Sequence[str]) -> float:
    report = _output(mca, "-mtriple=aarch64", f"-mcpu={MCA_CORES[core]}", "-iterations=200", text="\n".join(lines))
    return int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 200


def describe_kernels(blocks: Blocks, program: Path, core: str, mca: str | None) -> None:
    """Print each kernel's share, and its hottest block. With llvm-mca, also that block's use of the multiply pipes."""
    symbols = sorted(
        (int(line[:16], 16), line[19:]) for line in _output(f"{_TOOLS}nm", "--defined-only", program).splitlines()
    )
    symbols = [symbol for symbol in symbols if not symbol[1].startswith("$")]
    by_kernel: dict[str, Blocks] = {}
    for block, count in blocks.items():
        by_kernel.setdefault(symbols[bisect.bisect(symbols, (block[0] + 1,)) - 1][1], Counter())[block] = count
    for name, own in sorted(by_kernel.items(), key=lambda pair: -total(pair[1]))[:12]:
        start, length = hottest = max(own, key=lambda block: block[1] * own[block])
        span = f"--start-address={start}", f"--stop-address={start + 4 * length}"
        listing = _output(f"{_TOOLS}objdump", "-d", "--no-show-raw-insn", *span, program)
        lines = [re.sub(r"\w+ <.*", ".", line) for line in re.findall(r"^\s+\w+:\t(.*)$", listing, re.MULTILINE)]
        multiplies = list(filter(_MULTIPLIES.match, lines))
        text = f"  {name:12} {total(own) / 1e6:7.2f} M; its hottest block, at {start:#x}, takes "
        text += (
            f"{length * own[hottest] / max(total(own), 1):4.0%}: {len(multiplies)} multiplies in {length} instructions"
        )
        if mca and multiplies:
            # The pipes' rate is that of the same multiplies with nothing else to do and nothing to wait for.
            alone = [re.sub(r"v\d+", "v31", line) for line in multiplies]
            alone = [line.replace("v31", f"v{at % 16 + 15}", 1).replace("v31", "v0") for at, line in enumerate(alone)]
            text += f", {_cycles(mca, core, alone) / _cycles(mca, core, lines):.0%} of the pipes' rate"
        print(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MOBILENETS, help="files, or parts of the names of zoo models")
    parser.add_argument("--core", action="append", choices=list(TARGETS), help="by default cortex-a76 and cortex-a53")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--peers", action="store_true", help="count Arm NN and LiteRT too; downloads their Arm builds")
    parser.add_argument("--kernels", action="store_true", help="show where Strop's instructions go")
    parser.add_argument("--mca", metavar="PROGRAM", help="an llvm-mca of version 17 or later, for --kernels")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    paths = [Path(name) for name in options.models if Path(name).is_file()]
    if patterns := [name for name in options.models if not Path(name).is_file()]:
        paths += [entry.path() for entry in zoo.select(patterns, formats=("tflite",))]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        plugin = build_plugin(folder)
        for core in options.core or ("cortex-a76", "cortex-a53"):
            for path in paths:
                blocks = count_strop(path, core, plugin, folder, options.precision)
                counts = {"Strop": total(blocks)}
                counts |= {peer: count_peer(peer, path, core, plugin) for peer in _PEERS if options.peers}
                if options.json:
                    print(json.dumps({"core": core, "model": path.name, **counts}), flush=True)
                    continue
                figures = ", ".join(f"{engine} {count / 1e6:.1f} M" for engine, count in counts.items() if count)
                print(f"{core}  {path.name}: {figures}", flush=True)
                if options.kernels:
                    describe_kernels(blocks, folder / "program", core, options.mca)


if __name__ == "__main__":
    main()
