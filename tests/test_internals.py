"""The private torch and Lightning APIs that the package depends on, and the layering of its imports."""

import ast
import sys
import warnings

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.loggers import TensorBoardLogger
from torch.overrides import TorchFunctionMode

from ppl_metrics import PerplexityMeter
from ppl_metrics.lightning import internals
from ppl_metrics.scoring import cpu
from ppl_metrics.utilities import torch_internals
from tests.support.helpers import ROOT, run_python
from tests.support.models import Bigram, compute_mean_loss, make_loader, make_tokens, make_trainer, run_fit


class RecordingMode(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls.append(func)
        return func(*args, **kwargs or {})


def test_torch_function_modes_can_be_found_and_disabled():
    x = torch.ones(1)
    with RecordingMode() as outer_mode, RecordingMode() as inner_mode:
        assert [*map(torch_internals.is_mode_active, (outer_mode, inner_mode, RecordingMode()))] == [True, True, False]
        with torch_internals.disable_torch_function():
            x.neg()
        x.abs()
    assert outer_mode.calls == inner_mode.calls == [torch.Tensor.abs]


def test_dynamo_frame_skipping_and_subgraph_detection():
    graphs = []
    skipped_function = torch_internals.skip_dynamo_frame(lambda x: x.sin())
    torch_internals.configure_torch.__wrapped__()
    torch.compile(skipped_function, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert not graphs

    def negate_in_subgraph(x):
        return -x if torch_internals.is_tracing_subgraph() else x

    def call_in_all_contexts(x):
        return (
            negate_in_subgraph(x),
            torch.vmap(negate_in_subgraph)(x),
            torch.cond(x.sum() > 0, lambda x: negate_in_subgraph(x) * 1, lambda x: x * 1, (x,)),
        )

    outputs = torch.compile(call_in_all_contexts, backend="eager", fullgraph=True)(torch.ones(1))
    assert [output.item() for output in outputs] == [1, -1, -1]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_is_in_autograd_function_in_any_grad_mode(mode):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(torch_internals.is_in_autograd_function())

    with mode():
        assert Function.apply(torch.ones(1))
        assert not torch_internals.is_in_autograd_function()


def test_global_hooks_receive_kwargs_and_run_on_error():
    module, events = torch.nn.Linear(1, 1), []

    def pre_hook(module, args, kwargs):
        torch_internals.clear_kwargs_flag("test", module)
        events.append(list(kwargs))

    torch_internals.set_global_hooks("test", pre_hook, lambda *_: events.append("after"))
    with pytest.raises(RuntimeError):
        module(input=torch.ones(2))
    torch_internals.set_global_hooks("test", None, None)
    module(torch.ones(1))
    assert events == [["input"], "after"]


def test_lightning_internals_report_loop_progress(tmp_path):
    progress = []

    def record_progress(trainer, module, *_):
        assert internals.get_running_loaders(trainer) is trainer.train_dataloader
        assert internals.get_logged_keys(trainer) == {"user", "user_step", "user_epoch"}
        progress.append((internals.get_logger_step(trainer), internals.is_validation_next(trainer)))

    def step(module, x, y):
        module.log("user", 1.0, on_step=True, on_epoch=True)
        return compute_mean_loss(module, x, y)

    logger = TensorBoardLogger(tmp_path, prefix="p")
    run_fit(
        Bigram(step),
        make_tokens(12),
        LambdaCallback(on_train_batch_end=record_progress),
        accumulate_grad_batches=2,
        logger=logger,
    )
    assert progress == [(0, False), (0, False), (1, True)]
    assert (internals.get_tag_prefix(logger), internals.logs_hp_metric(logger)) == ("p-", True)


def test_missing_lightning_attribute_raises_at_setup():
    trainer = make_trainer()
    del trainer.fit_loop.epoch_loop._batches_that_stepped
    with pytest.raises(RuntimeError, match=r"relies on `_batches_that_stepped`.*Lightning"):
        trainer.fit(Bigram(), make_loader(*make_tokens(4)))
    assert trainer.global_step == 0


def test_missing_torch_attribute_raises_after_import():
    script = """
import torch, torch._dynamo, pytorch_lightning
del torch._dynamo.types.FrameExecStrategy
from tests.support.models import *
print("imported")
run_fit(Bigram(), make_tokens(4))
"""
    output = run_python("-c", script, exit_code=1)
    assert "imported" in output
    assert "relies on `_dynamo.types.FrameExecStrategy`" in output


def test_cpu_kernel_uses_torch_thread_pool():
    assert cpu._load_parallel_for().__name__ == "torch_parallel_for"


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_deprecation_warning_from_package_fails_the_suite(category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "tensorboard.py", 1, module="ppl_metrics.lightning.tensorboard")


LAYERS = [
    "utilities",
    "scoring",
    "functional",
    "metrics",
    "data",
    "aggregation",
    "tracing",
    "analysis",
    "comparison",
    "meter",
    "huggingface",
    "lightning",
]


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".") for alias in node.names
            )


def test_imports_follow_layer_order():
    package = ROOT / "ppl_metrics"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for name in iterate_imports(path):
            assert name[0] != "ppl_metrics" or LAYERS.index(name[1]) <= LAYERS.index(layer), (path, name)
            assert layer == "lightning" or "lightning" not in name[0], (path, name)


def test_every_class_has_docstring():
    for path in (ROOT / "ppl_metrics").rglob("*.py"):
        classes = [
            node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.ClassDef)
        ]
        assert all(map(ast.get_docstring, classes)), path


def list_called_functions(function):
    """Return (file, name) for each package function that `function` calls, except comprehensions and lambdas."""
    called = set()
    sys.setprofile(lambda frame, event, _: called.add(frame.f_code) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    package_code = [code for code in called if code.co_filename.startswith(str(ROOT / "ppl_metrics"))]
    return [(code.co_filename, code.co_name) for code in package_code if not code.co_name.startswith("<")]


def test_meter_update_skips_tracing_and_analysis():
    meter, logits, target = PerplexityMeter(), torch.randn(2, 5, 11), torch.randint(11, (2, 5))
    meter.update(logits, target)
    called = list_called_functions(lambda: meter.update(logits, target))
    assert not [file for file, _ in called if "tracing" in file or "analysis" in file]
    assert 10 < len(called) <= 50


def test_is_compiler_running_only_during_compilation():
    states = []

    def record_state(graph, inputs):
        states.append(torch_internals.is_compiler_running())
        return graph

    torch.compile(lambda x: x.cos(), backend=record_state)(torch.ones(1))
    assert [*states, torch_internals.is_compiler_running()] == [True, False]
