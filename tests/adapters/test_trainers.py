"""Lightning, Accelerate and Trainer on two ranks. Only those ranks import the libraries."""

import functools
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import thinwire
from support import trainers
from support.models import flat
from support.ranks import on_ranks
from support.trainers import TRAIN, Plan

LIBRARIES = ["lightning", "accelerate", "transformers"]
each_library = pytest.mark.parametrize("library", LIBRARIES)
DGC = "dgc:density=0.05,warmup_steps=5"


def on_two_ranks(body):
    @on_ranks(2)
    @functools.wraps(body)
    def test(**arguments):
        with trainers.as_under_torchrun():
            body(**arguments)

    return test


@contextmanager
def warns_on(ranks, text):
    """Once on each of these ranks, and not on the others."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", thinwire.ThinwireWarning)
        yield
    said = [str(each.message) for each in caught if each.category is thinwire.ThinwireWarning]
    assert [text in message for message in said] == [True] * (dist.get_rank() in ranks), said


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def bytes_written():
    """By this process, to sockets too, as the kernel counts them."""
    return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel counts no bytes here")
@pytest.mark.parametrize("library", [*LIBRARIES, "pytorch_lightning"])
@on_two_ranks
def test_fewer_bytes_are_sent(library):
    def cost(spec):
        before = bytes_written()
        TRAIN[library](Plan(spec, epochs=20))
        return bytes_written() - before

    TRAIN[library](Plan("int4", epochs=1))  # Imports and kernels write their caches.
    stock, gradients = cost(None), 60 * 4 * 2 * trainers.WIDTH**2
    assert stock > gradients
    assert cost("int4") < stock / 5


@each_library
@pytest.mark.parametrize("spec", [thinwire.methods.Int4(), DGC], ids=str)
@on_two_ranks
def test_accumulation_and_loss_scaling_give_the_bits_of_a_plain_loop(library, spec):
    result = TRAIN[library](Plan(spec, accumulate=2, scaled=True))
    assert result == trainers.by_hand(Plan(spec, accumulate=2))
    assert result.wire.stats().steps == 6


@each_library
@pytest.mark.parametrize("spec", ["powersgd", DGC, {"*.0.weight": "qsgd", "*": "sign"}], ids=str)
@on_two_ranks
def test_a_resumed_run_ends_with_the_same_bits(library, spec, tmp_path):
    TRAIN[library](Plan(spec, epochs=1, folder=tmp_path))
    resumed = TRAIN[library](Plan(spec, folder=tmp_path, resume=True))
    whole = TRAIN[library](Plan(spec))
    assert resumed == whole
    assert resumed.wire.stats() == whole.wire.stats()
    # The library has deleted the first checkpoint, and our files with it.
    assert len(list(tmp_path.rglob("*-rank-*"))) == (0 if library == "lightning" else 2)


class WithAdamW(Plan):
    def optimizer(self, net):
        return torch.optim.AdamW(net.parameters(), lr=0.01)


@each_library
@on_two_ranks
def test_lockstep_gives_the_same_bits_through_a_resume_and_with_loss_scaling(library, tmp_path):
    TRAIN[library](WithAdamW("lockstep", epochs=1, folder=tmp_path, scaled=True))
    resumed = TRAIN[library](WithAdamW("lockstep", folder=tmp_path, resume=True, scaled=True))
    assert resumed == TRAIN[library](WithAdamW("lockstep"))
    assert resumed.wire.stats().ratio > 10


class WithoutMoments(Plan):
    """These libraries save only rank 0's optimizer, so under Adam a resume is close, not exact."""

    def optimizer(self, net):
        return torch.optim.SGD(net.parameters(), lr=0.5)


def saved_weights(folder):
    if files := list(folder.rglob("model.safetensors")):
        return safetensors.torch.load_file(files[0])
    stored = torch.load(next(folder.glob("*.ckpt")))["state_dict"]
    return {name.removeprefix("net."): weights for name, weights in stored.items()}


@each_library
@pytest.mark.parametrize("spec", ["thin", "diloco:interval=2"])
@on_two_ranks
def test_the_shared_weights_are_saved_and_each_ranks_own_come_back(library, spec, tmp_path):
    TRAIN[library](WithoutMoments(spec, epochs=1, folder=tmp_path))
    expected = trainers.by_hand(WithoutMoments(spec, epochs=1))
    reloaded = trainers.Result(trainers.Net(), None)
    reloaded.net.load_state_dict(saved_weights(tmp_path))
    assert reloaded != expected
    with expected.wire.synced():
        assert reloaded == expected

    dist.barrier()
    resumed = TRAIN[library](WithoutMoments(spec, folder=tmp_path, resume=True))
    whole = trainers.by_hand(WithoutMoments(spec))
    if library != "accelerate":  # Its loop is the user's own, and so is the flush at its end.
        whole.wire.flush()
    assert resumed == whole


@on_two_ranks
def test_lightning_and_trainer_validate_the_shared_weights():
    seen, plan = [], WithoutMoments("thin", epochs=1)

    def look(net):
        seen.append(flat(net.parameters()))

    trainer, module = trainers.lightning_parts(plan, num_sanity_val_steps=0)
    module.validation_step = lambda *_: look(module)
    trainer.fit(module, val_dataloaders=torch.utils.data.DataLoader([0, 1]))

    from thinwire.adapters.transformers import compress

    trainer = trainers.transformers_trainer(plan)
    trainer.args.eval_strategy, trainer.eval_dataset = "epoch", plan.samples()[:2]
    trainer.model.register_forward_pre_hook(lambda net, _: None if net.training else look(net))
    compress(trainer, "thin")
    trainer.train()

    expected = trainers.by_hand(plan)
    with expected.wire.synced():
        assert [torch.equal(each, flat(expected.net.parameters())) for each in seen] == [True] * 2


@each_library
@on_two_ranks
def test_checkpoints_pass_between_stock_runs_and_other_methods(library, tmp_path):
    def resume(before, after):
        folder = tmp_path / f"{before}-{after}"
        TRAIN[library](Plan(before, epochs=1, folder=folder))
        return TRAIN[library](Plan(after, folder=folder, resume=True))

    with warns_on([0, 1], "has no residuals for rank"):
        assert resume(None, "int4").wire.stats().steps == 3
    with warns_on([0], "are from sign, so int4 drops them"):
        assert resume("sign", "int4").wire.stats().steps == 3
    assert resume("dense", None) == TRAIN[library](Plan(None))


@pytest.mark.parametrize(
    ("library", "setting"), [("lightning", "gradient_clip_val"), ("transformers", "max_grad_norm")]
)
@on_two_ranks
def test_the_librarys_clipping_is_refused_under_dgc_alone(library, setting):
    with pytest.raises(thinwire.UsageError, match=f"Set {setting}=0.*'dgc:clip=1.0'"):
        TRAIN[library](Plan("dgc", clip=1.0))
    assert TRAIN[library](Plan("signsgd", epochs=1, clip=1.0)).wire.stats().steps == 3
    assert TRAIN[library](Plan("int4", clip=1e-3)) != TRAIN[library](Plan("int4"))


@on_two_ranks
def test_a_second_fit_or_train_keeps_the_residuals():
    # Momentum would show that Lightning builds a new optimizer, and plain SGD does not.
    class Memoryless(Plan):
        def optimizer(self, net):
            return torch.optim.SGD(net.parameters(), lr=0.5)

    whole = trainers.by_hand(Memoryless("sign"))
    first = TRAIN["lightning"](Memoryless("sign", epochs=1))
    first.trainer.fit_loop.max_epochs = 2
    first.trainer.fit(first.trainer.lightning_module)
    assert first == whole

    first = TRAIN["transformers"](Memoryless("sign", epochs=1))
    first.trainer.train()
    assert first == whole
    assert first.wire.stats().steps == 6


@on_two_ranks
def test_a_second_train_hands_dgc_the_new_optimizer():
    first = TRAIN["transformers"](Plan(DGC, epochs=1))
    first.trainer.optimizer = Plan(DGC).optimizer(first.net)
    first.trainer.train()
    stepped = first.trainer.optimizer.state
    assert "momentum_buffer" in stepped[first.net.layers[0].bias]
    assert "momentum_buffer" not in stepped[first.net.layers[0].weight]


@on_two_ranks
def test_lightning_saves_on_rank_0_alone_and_then_on_all(tmp_path):
    from thinwire.adapters import lightning

    result = TRAIN["lightning"](Plan("sign", epochs=1))
    alone, together = tmp_path / "step=3.ckpt", tmp_path / "together.ckpt"
    with warns_on([0], "holds only rank 0's residuals"):
        if dist.get_rank() == 0:
            with mock.patch.object(lightning, "_PATIENCE_SECONDS", 0.05):
                result.trainer.save_checkpoint(alone)
        else:
            dist.barrier()  # Lightning's own, which it reaches after writing.
    result.trainer.save_checkpoint(together)

    stored = torch.load(together, weights_only=True)["thinwire"]
    assert stored["format"] == 1
    torch.testing.assert_close(
        stored["ranks"][dist.get_rank()]["tensors"], result.wire.state_dict()["tensors"]
    )
    with warns_on([1], "lacks the residuals of rank 1"):
        resumed = TRAIN["lightning"](Plan("sign", folder=tmp_path, resume=True))
    assert resumed.wire.stats().steps == 6


@pytest.mark.parametrize("late", [0, 1])
@on_two_ranks
def test_lightning_keeps_the_residuals_of_a_rank_that_is_late_for_a_save(late, tmp_path):
    from thinwire.adapters import lightning, state_to_rank_0

    result, path = TRAIN["lightning"](Plan("sign", epochs=1)), tmp_path / "late.ckpt"
    with (
        mock.patch.object(lightning, "_PATIENCE_SECONDS", 0.05),
        mock.patch.object(state_to_rank_0, "_LEAVING_SECONDS", 0.05),
    ):
        time.sleep(0.7 * (dist.get_rank() == late))
        result.trainer.save_checkpoint(path)
    result.trainer.save_checkpoint(tmp_path / "next.ckpt")
    for saved in (path, tmp_path / "next.ckpt"):
        own = torch.load(saved, weights_only=True)["thinwire"]["ranks"][dist.get_rank()]
        torch.testing.assert_close(own["tensors"], result.wire.state_dict()["tensors"])


@on_two_ranks
def test_lightning_carries_residuals_through_a_fit_with_no_steps_left(tmp_path):
    TRAIN["lightning"](Plan("sign", epochs=1, folder=tmp_path))
    idle = TRAIN["lightning"](Plan("sign", epochs=1, folder=tmp_path, resume=True))
    idle.trainer.save_checkpoint(tmp_path / "again.ckpt")
    first, again = (
        torch.load(tmp_path / name)["thinwire"] for name in ("step=3.ckpt", "again.ckpt")
    )
    torch.testing.assert_close(again["ranks"][1]["tensors"], first["ranks"][1]["tensors"])


@on_two_ranks
def test_accelerate_saves_and_loads_on_rank_0_alone_and_ignores_stale_files(tmp_path):
    result = TRAIN["accelerate"](Plan("sign", epochs=1))
    accelerator, model = result.trainer
    accelerator.save_state(tmp_path)
    accelerator.backward(model(dist.get_rank())["loss"])
    on_rank_0(lambda: (accelerator.save_state(tmp_path), accelerator.load_state(tmp_path)))
    with warns_on([1], "lacks the residuals of rank 1"):
        accelerator.load_state(tmp_path)
    assert result.wire.stats().steps == 4


@on_two_ranks
def test_accelerate_keeps_two_models_apart(tmp_path):
    from accelerate import Accelerator

    from thinwire.adapters.accelerate import compress

    def build(order):
        accelerator = Accelerator(cpu=True)
        models = accelerator.prepare(trainers.Net(), trainers.Net())
        wires = {at: compress(accelerator, models[at], "sign") for at in order}
        return accelerator, models, wires

    accelerator, models, saved = build([0, 1])
    for sample, model in enumerate(models):
        accelerator.backward(model(sample)["loss"])
    accelerator.save_state(tmp_path)
    dist.barrier()
    accelerator, models, loaded = build([1, 0])
    accelerator.load_state(tmp_path)
    for at in (0, 1):
        found, wanted = (wires[at].state_dict()["tensors"] for wires in (loaded, saved))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@on_two_ranks
def test_damaged_files_and_later_formats_are_named(tmp_path):
    accelerator, _model = TRAIN["accelerate"](Plan("sign", epochs=1)).trainer
    accelerator.save_state(tmp_path)
    file = tmp_path / "thinwire" / "model-0-rank-1.safetensors"
    on_rank_0(lambda: file.write_bytes(file.read_bytes()[:-9]))
    with pytest.raises(thinwire.ThinwireError, match=rf"{file} is damaged.*Delete it"):
        accelerator.load_state(tmp_path)
    on_rank_0(lambda: safetensors.torch.save_file({"a": torch.ones(1)}, file, {"format": "2"}))
    with pytest.raises(thinwire.UsageError, match=r"have format 2.*upgrade thinwire"):
        accelerator.load_state(tmp_path)

    TRAIN["lightning"](Plan("sign", epochs=1, folder=tmp_path))
    file = tmp_path / "step=3.ckpt"
    on_rank_0(lambda: torch.save(torch.load(file) | {"thinwire": {"format": 2}}, file))
    with pytest.raises(thinwire.UsageError, match=r"have format 2.*upgrade thinwire"):
        TRAIN["lightning"](Plan("sign", folder=tmp_path, resume=True))


@on_two_ranks
def test_trainer_saves_no_residuals_with_the_model_alone(tmp_path):
    TRAIN["transformers"](Plan("sign", folder=tmp_path), save_only_model=True)
    assert (tmp_path / "checkpoint-6" / "model.safetensors").exists()
    assert not list(tmp_path.rglob("thinwire"))


@on_two_ranks
def test_wrong_calls_and_other_parallelisms_are_refused():
    from accelerate import Accelerator, DistributedType
    from lightning.pytorch.strategies import ModelParallelStrategy

    from thinwire.adapters import accelerate, lightning, transformers

    def refused(text):
        return pytest.raises(thinwire.UsageError, match=text)

    with refused("unknown method 'int5'"):
        lightning.Compression("int5")
    with refused("not ModelParallelStrategy"):
        TRAIN["lightning"](Plan("int4"), strategy=ModelParallelStrategy(1, 2), devices=2)
    with refused("this job has 2 ranks.*strategy='ddp'"):
        TRAIN["lightning"](Plan("int4"), strategy="auto", devices=1)

    accelerator, net = Accelerator(cpu=True), trainers.Net()
    with refused("the call is"):
        accelerate.compress(net, "int4")
    with refused(r"after accelerator.prepare\(\)"):
        accelerate.compress(accelerator, net, "int4")
    model, _ = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    with refused(r"Pass the model that accelerator.prepare\(\) returned"):
        accelerate.compress(accelerator, net, "int4")
    with refused("only with torch.optim.SGD, not AdamW"):
        accelerate.compress(accelerator, model, "dgc")

    trainer = trainers.transformers_trainer(Plan("int4"))
    with refused("takes a transformers.Trainer, not a Net"):
        transformers.compress(net, "int4")
    # Neither can start without a GPU, so their state is set by hand.
    for kind, name in ((DistributedType.FSDP, "FSDP"), (DistributedType.DEEPSPEED, "DeepSpeed")):
        accelerator.state.distributed_type = kind
        with refused(f"not {name}"):
            accelerate.compress(accelerator, model, "int4")
        with refused(f"not {name}"):
            transformers.compress(trainer, "int4")
    accelerator.state.distributed_type = DistributedType.MULTI_CPU
    transformers.compress(trainer, "int4")
    with refused("only once"):
        transformers.compress(trainer, "int4")
    trainer.evaluate([{"sample": 0}])
    with refused("use eval_on_start=True"):
        trainer.train()
