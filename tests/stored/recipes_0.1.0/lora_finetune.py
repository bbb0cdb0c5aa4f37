"""Supervised fine-tuning of LoRA, DoRA or QLoRA adapters, on one device or many."""

from torchtune_gradnorm.training import (
    Batch,
    Checkpoints,
    Data,
    Mean,
    Run,
    TokenLoss,
    Trainer,
    load_lora_model,
    lora_weights,
    predict,
    recipe,
)


@recipe
def lora_finetune(run: Run) -> None:
    loss = TokenLoss(run)
    data = Data(run, ignore_index=loss.ignore_index)
    checkpoints = Checkpoints(run)
    model = load_lora_model(run, checkpoints.load())

    def objective(batch: Batch) -> dict[str, Mean]:
        logits, labels = predict(model, batch, loss)
        return {"loss": loss(batch, logits, labels)}

    trainer = Trainer(run, model, data, objective)
    for epoch in run.epochs(data.steps_per_epoch):
        for indices in data.steps(epoch):
            run.log(trainer.step(indices))
        checkpoints.save(epoch, lora_weights(run, model), trainer)


if __name__ == "__main__":
    lora_finetune()
