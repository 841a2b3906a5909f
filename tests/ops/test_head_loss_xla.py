import re

import pytest
import torch

from foundry_ext.ops.loss import static
from foundry_ext.ops.loss.fused import head_loss
from tests.support.plain_loss import head_problem, plain_loss, relative_error
from tests.support.processes import run_ranks

OPTIONS = {"z_loss": 0.01, "softcap": 3.0}
SCALE = 1 + 2**-8 - 2**-12  # 1 in bf16


def problem(seed):
    return head_problem(seed, batch=4, time=24, dtype=torch.float32)


def score_on_four_devices():
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as metrics
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    xr.use_spmd()
    static.LOGITS_PER_SLICE = 4 * 12 * 700
    mesh, device, results = xs.Mesh(list(range(4)), (4,), ("data",)), xm.xla_device(), []
    for seed, half in [(0, False), (1, False), (2, True)]:
        hidden, weight, _, targets = (tensor.detach().to(device) for tensor in problem(seed))
        xs.mark_sharding(hidden, mesh, ("data", None, None))
        xs.mark_sharding(targets, mesh, ("data", None))
        xs.mark_sharding(weight, mesh, ("data", None))
        metrics.clear_all()
        with torch.autocast("xla", torch.bfloat16, enabled=half):
            loss = head_loss(hidden.requires_grad_(), weight.requires_grad_(), targets, **OPTIONS)
        (loss.total / 7).backward()
        outputs = [*loss, hidden.grad, weight.grad]
        program = torch_xla._XLAC._get_xla_tensors_hlo(outputs)
        xm.mark_step()
        xm.wait_device_ops()
        host_work = [name for name in metrics.counter_names() if name.startswith("aten::")]
        results.append(
            {
                "host_work": host_work or metrics.metric_data("TransferFromDeviceTime"),
                "compiled": metrics.metric_data("CompileTime") is not None,
                "logit_shapes": set(re.findall(r"\[(\d+(?:,\d+)*),700\]", program)),
                "product_types": set(re.findall(r"= (\w+)\[[^ ]* dot\(", program)),
                "outputs": [output.detach().cpu() for output in outputs],
            }
        )
    return results


def scale_a_bf16_gradient():
    """The gradient scaled by a number that bf16 can't hold, and unscaled."""
    hidden, weight, _, targets = (tensor.detach().to("xla") for tensor in problem(0))
    weight = weight.bfloat16().requires_grad_()
    totals = [head_loss(hidden.bfloat16(), weight, targets, **OPTIONS).total * scale for scale in (SCALE, 1)]
    return [torch.autograd.grad(total, weight)[0].cpu() for total in totals]


def both_on_xla():
    return score_on_four_devices(), scale_a_bf16_gradient()


@pytest.mark.slow
@pytest.mark.xla
def test_on_xla_it_is_one_static_program_that_keeps_the_batch_dimension():
    environment = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}
    ((results, (scaled, unscaled)),) = run_ranks(both_on_xla, 1, env=environment, timeout=300)
    assert torch.equal(scaled, (unscaled.float() * SCALE).bfloat16())
    assert [result["compiled"] for result in results] == [True, False, True]
    assert [result["product_types"] for result in results] == [{"f32"}, {"f32"}, {"bf16"}]
    for seed, (result, tolerance) in enumerate(zip(results, (1e-5, 1e-5, 2e-2), strict=True)):
        assert not result["host_work"]
        assert "4,12" in result["logit_shapes"] and not {"4,24", "48", "96"} & result["logit_shapes"]
        hidden, weight, _, targets = problem(seed)
        terms = plain_loss(hidden.double(), weight.double(), targets, **OPTIONS)
        expected = [*terms, *torch.autograd.grad(terms[0] / 7, [hidden, weight])]
        for actual, wanted in zip(result["outputs"], expected, strict=True):
            assert relative_error(actual, wanted) < tolerance
