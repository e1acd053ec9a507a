import pytest
import torch
from torch.utils.data import StackDataset

import dac

pytestmark = pytest.mark.slow


def train_vit(directory, resume_from_checkpoint=None):
    from transformers import TrainingArguments, ViTConfig, ViTForImageClassification

    from dac.hugging_face import AdversarialTrainer

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, num_labels=3, **sizes)
    model = ViTForImageClassification(config)
    dataset = StackDataset(pixel_values=torch.rand(20, 3, 8, 8), labels=torch.arange(20) % 3)
    training_inputs = []
    model.register_forward_pre_hook(
        lambda module, _, inputs: (module.training and training_inputs.append(inputs)) or None,
        with_kwargs=True,
    )
    arguments = TrainingArguments(
        directory,
        max_steps=6,
        save_steps=4,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        logging_steps=6,
        use_cpu=True,
    )
    curriculum = dac.Curriculum(dac.PGD(model, 0.1, steps=3), eps_ramp=6)
    trainer = AdversarialTrainer(model, arguments, train_dataset=dataset, curriculum=curriculum)
    trainer.train(resume_from_checkpoint)
    return trainer, dataset, training_inputs[-1]["pixel_values"]


def test_trainer_attacks_batches_steps_once_per_update_and_resumes_exactly(tmp_path):
    trainer, dataset, attacked = train_vit(tmp_path / "whole")
    distances = (attacked[:, None] - dataset[:]["pixel_values"]).abs().flatten(2).amax(2).amin(1)
    assert distances.tolist() == pytest.approx([trainer.curriculum.last.eps] * 4, abs=1e-6)
    assert trainer.curriculum.state_dict()["step"] == 6
    assert trainer.state.log_history[0]["attack_passes"] >= 1

    resumed, _, _ = train_vit(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-4"))
    assert resumed.curriculum.state_dict() == trainer.curriculum.state_dict()
    torch.testing.assert_close(
        resumed.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0
    )


def build_language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 12, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **dropouts)
    token_ids = torch.randint(12, (6, 7))
    attention_mask = (torch.arange(7) < torch.arange(2, 8)[:, None]).long()
    batch = {"input_ids": token_ids, "attention_mask": attention_mask}
    return GPT2LMHeadModel(config), batch, token_ids.masked_fill(attention_mask == 0, -100)


@pytest.mark.parametrize("task", [dac.tasks.CausalLM(), dac.tasks.ModelLoss()])
def test_language_model_step_follows_transformers_loss(task):
    model, batch, labels = build_language_model()
    embeddings = model.get_input_embeddings()(batch.pop("input_ids")).detach().requires_grad_()
    batch["inputs_embeds"] = embeddings
    (gradient,) = torch.autograd.grad(model(**batch, labels=labels).loss, embeddings)
    attack = dac.PGD(model, 0.1, steps=1, random_start=False, bounds=None, task=task)
    expected = embeddings + 0.1 * gradient.sign()
    torch.testing.assert_close(attack(batch, labels)["inputs_embeds"], expected)
    with pytest.raises(ValueError, match=r"ambiguous.*CausalLM\(\)"):
        dac.PGD(model, bounds=None)(batch, labels)


def test_token_accuracy_is_that_of_shifted_labels():
    model, batch, labels = build_language_model()
    is_correct = model(**batch).logits[:, :-1].argmax(2) == labels[:, 1:]
    options = {"task": dac.tasks.CausalLM(), "layer": model.get_input_embeddings(), "bounds": None}
    result = dac.evaluate(model, batch | {"labels": labels}, eps=0.5, suite="pgd20", **options)
    assert (result.label_count, result.correct) == ((labels[:, 1:] >= 0).sum(), is_correct.sum())
    assert result.robust < result.correct


@pytest.mark.parametrize("layer_name", ["wte", "h.0", "h.0.mlp"])
def test_trainer_perturbs_a_layer_equally_under_gradient_checkpointing(layer_name, tmp_path):
    import peft
    from transformers import TrainingArguments

    from dac.hugging_face import AdversarialTrainer

    def train_adapters(eps, is_checkpointed):
        torch.manual_seed(0)
        base, batch, labels = build_language_model()
        layer = base.transformer.get_submodule(layer_name)
        model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
        attack = dac.PGD(model, eps, steps=2, bounds=None, task=dac.tasks.CausalLM(), layer=layer)
        options = {"max_steps": 2, "learning_rate": 1.0, "optim": "sgd", "save_strategy": "no"}
        arguments = TrainingArguments(
            tmp_path, activation_checkpointing=is_checkpointed, use_cpu=True, **options
        )
        curriculum = dac.Curriculum(attack, schedule=dac.schedules.constant(0))
        dataset = StackDataset(**batch, labels=labels)
        trainer = AdversarialTrainer(model, arguments, None, dataset, curriculum=curriculum)
        return trainer.train().training_loss, peft.get_peft_model_state_dict(model)

    attacked = train_adapters(0.3, is_checkpointed=False)
    torch.testing.assert_close(train_adapters(0.3, is_checkpointed=True), attacked)
    assert attacked[0] > train_adapters(1e-6, is_checkpointed=False)[0] + 0.05
