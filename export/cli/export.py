"""`flawgate export`: applies the exact rewrites to a model."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from edge.cli.parser import Program, print_json
from edge.core.errors import InputError, prefix_errors_with_path
from edge.io.atomic import write_file
from export.cli.extras import require_export_extra
from export.cli.model_argument import add_model_arguments, open_as_onnx
from export.cli.options import parse_batch_size
from export.graph.pass_result import PassResult


def register(program: Program) -> None:
    """Add the `export` subcommand to `program`."""
    parser = program.add_command("export", _run_export)
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.onnx")
    parser.add_argument("--batch", type=parse_batch_size, metavar="N", help="change the batch size")
    parser.add_argument(
        "--form",
        choices=("experts", "mixed"),
        default="experts",
        help="form of dynamic convolutions: static kernels (default), or one mixed at run time",
    )


def _run_export(arguments: Namespace) -> None:
    """Apply the exact float rewrites, keeping the model's inputs and outputs."""
    require_export_extra()
    from export.graph.editing import load_model
    from export.rewrites.apply import apply_rewrites

    with open_as_onnx(arguments) as path:
        model = load_model(path)
    if arguments.output.exists() and arguments.output.samefile(arguments.model):
        raise InputError(f"{arguments.output}: is the input; choose another output file")
    with prefix_errors_with_path(arguments.model):
        rewritten = apply_rewrites(model, arguments.batch, lambda _: arguments.form)
    write_file(arguments.output, rewritten.model.SerializeToString())
    if arguments.json:
        print_json({"rewrites": rewritten.outcomes, "rewrite_error": rewritten.error})
    else:
        print_rewrites(rewritten.outcomes, rewritten.error)
        print(f"wrote {arguments.output}")


def print_rewrites(results: Iterable[PassResult], error: float) -> None:
    """Print one line for each distinct result, then the maximum relative `error`."""
    nodes: dict[tuple[str, bool, str], list[str]] = defaultdict(list)
    for result in results:
        nodes[result.rewrite, result.changed, result.detail].append(result.node)
    for (rewrite, changed, detail), names in nodes.items():
        if changed:
            print(f"{rewrite}{f' x{len(names)}' if names[1:] else ''}: {detail}")
        else:
            print(f"{rewrite} skipped, since {detail}: {', '.join(names)}")
    print(f"equal to the original within {error:.0e} on sample inputs")
