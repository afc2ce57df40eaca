"""Packed documents in real, small transformers models."""

import numpy as np
import pytest
import torch

import shardline as sl

pytestmark = pytest.mark.trainers

DOCUMENTS = [np.random.default_rng(n).integers(5, 90, size).tolist() for n, size in enumerate([7, 1, 9, 4, 6, 3, 8])]
SMALL = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
WIDE = {"intermediate_size": 64, "num_key_value_heads": 2}
MODELS = {
    "llama": WIDE,
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 64},
    "mistral": WIDE | {"sliding_window": 3},
    "gemma3_text": WIDE | {"sliding_window": 3, "head_dim": 8},
    "mixtral": WIDE | {"num_local_experts": 4},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bert": {"intermediate_size": 64},
}


def model_of(name, attention="sdpa", **options):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL, **MODELS.get(name, {}), **options)
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(config, attn_implementation=attention).eval()


def blocks():
    samples = sl.dataset([{"input_ids": ids, "labels": ids, "number": n} for n, ids in enumerate(DOCUMENTS)])
    return samples.pack(16, whole=True, boundaries=True, per_token={"labels": 0})


def alone(model):
    """Each document's logits, and the mean loss over all that can be predicted."""
    outputs = [model(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])) for ids in DOCUMENTS]
    shifted = model.config.model_type != "bert"
    losses = [(out.loss.item(), len(ids) - shifted) for out, ids in zip(outputs, DOCUMENTS) if len(ids) > shifted]
    return [out.logits[0].detach() for out in outputs], sum(a * n for a, n in losses) / sum(n for _, n in losses)


def check_logits(logits, expected):
    for row, block in zip(logits, blocks(), strict=True):
        for sample, start, stop in zip(block["samples"], block["cu_seqlens"], block["cu_seqlens"][1:]):
            torch.testing.assert_close(row[start:stop], expected[sample["number"]], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_each_document_gets_its_own_logits_and_loss(name, attention):
    model, (batch,) = model_of(name, attention), blocks().batched(8).varlen()
    expected, loss = alone(model)
    before = torch.get_rng_state()
    inputs = sl.trainers.packed_inputs(batch, model.train())
    assert model.training and torch.get_rng_state().equal(before)
    output = model.eval()(**inputs)
    check_logits(output.logits, expected)
    assert output.loss.item() == pytest.approx(loss, rel=1e-5)
    with pytest.raises(AssertionError):
        check_logits(
            model(**{key: batch[key] for key in ("input_ids", "attention_mask", "position_ids")}).logits, expected
        )


@pytest.mark.parametrize("name", ["mamba", "bloom"])
def test_a_model_that_cannot_keep_documents_apart_is_refused(name, tmp_path):
    with pytest.raises(sl.UsageError, match="cannot keep packed documents apart"):
        sl.trainers.packed_inputs(next(iter(blocks().batched(8))), model_of(name, "eager"))
    with pytest.raises(sl.UsageError, match="cannot keep packed documents apart"):
        trainer(model_of(name, "eager"), blocks(), tmp_path).train()


def trainer(model, data, folder, **options):
    from transformers import TrainingArguments

    class Watching(sl.trainers.HFTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            assert "attention_mask" in inputs
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            self.logits = outputs.logits.detach()
            return (loss, outputs) if return_outputs else loss

    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments(str(folder), max_steps=1, learning_rate=0, **quiet)
    return Watching(model, arguments, train_dataset=data, **options)


@pytest.mark.parametrize("wiring", ["blocks", "batches", "own collator"])
def test_the_trainer_keeps_documents_apart_in_training_and_evaluation(wiring, tmp_path):
    def without_positions(samples):
        return {name: torch.tensor(np.stack([each[name] for each in samples])) for name in ("input_ids", "labels")}

    model = model_of("llama")
    expected, loss = alone(model)
    collator = {"data_collator": without_positions} if wiring == "own collator" else {}
    watching = trainer(model, blocks().batched(8) if wiring == "batches" else blocks(), tmp_path, **collator)
    assert watching.train().training_loss == pytest.approx(loss, rel=1e-5)
    check_logits(watching.logits, expected)
    assert watching.evaluate(blocks().split_by_rank(False))["eval_loss"] == pytest.approx(loss, rel=1e-5)
    check_logits(watching.logits, expected)
    assert not model._forward_pre_hooks


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        hidden = self.model.model(input_ids=input_ids)[0]  # The trunk, as a chunked loss calls it.
        return {"loss": self.model.loss_function(self.model.lm_head(hidden), labels, 96)}


def test_the_trainer_reaches_a_model_inside_the_users_own(tmp_path):
    model, plain = model_of("llama"), blocks().map(lambda block: {k: v for k, v in block.items() if k != "cu_seqlens"})
    arguments = trainer(model, None, tmp_path).args
    own = sl.trainers.HFTrainer(Wrapper(model), arguments, train_dataset=blocks())
    assert own.train().training_loss == pytest.approx(loss := alone(model)[1], rel=1e-5)
    evaluated = sl.trainers.HFTrainer(model, arguments).evaluate(plain.split_by_rank(False))
    assert evaluated["eval_loss"] == pytest.approx(loss, rel=1e-5)


def test_labels_that_the_user_has_shifted_are_kept():
    (batch,) = blocks().batched(8)
    shifted = batch | {"labels": batch["labels"].roll(-1, 1)}
    assert (sl.trainers.packed_inputs(shifted, model_of("llama"))["labels"] != -100).equal(batch["attention_mask"])


@pytest.mark.parametrize("wiring", ["packed ahead of time", "padded batches"])
def test_the_loss_is_that_of_each_document_once(wiring, tmp_path):
    stored = sl.dataset([{k: v for k, v in block.items() if k != "samples"} for block in blocks()])
    with pytest.warns(sl.ShardlineWarning, match="keep that field too"):
        trainer(model_of("llama"), stored.rename(bounds="cu_seqlens"), tmp_path).train()
    model, data = model_of("llama"), blocks().batched(8, pad=True) if wiring == "padded batches" else stored
    assert trainer(model, data, tmp_path).train().training_loss == pytest.approx(alone(model)[1], rel=1e-5)
    with pytest.raises(sl.UsageError, match="without batched"):
        trainer(model, None, tmp_path).evaluate(blocks().batched(2))


def test_a_teacher_beside_the_model_is_tried_too(tmp_path):
    class Distilled(Wrapper):
        def forward(self, input_ids, labels):
            self.teacher(input_ids=input_ids)
            return super().forward(input_ids, labels)

    both = Distilled(model_of("llama"))
    both.teacher = model_of("bloom", "eager")
    with pytest.raises(sl.UsageError, match="BloomForCausalLM cannot keep"):
        sl.trainers.HFTrainer(both, trainer(both, None, tmp_path).args, train_dataset=blocks()).train()
