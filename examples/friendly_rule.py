"""A rule of your own: friendly adversarial training (Zhang et al. 2020), with a growing tau."""

import torch
from sklearn.datasets import load_digits

import dac
from dac.rules import AttackConfig, Rule, StopDecision, StoppingPolicy


class FriendlyRule(Rule):
    def create_policy(self, step: int, attack: dac.Potency) -> StoppingPolicy:
        return FriendlyPolicy(AttackConfig(attack.levels, range(1, attack.levels)), tau=step // 25)


class FriendlyPolicy(StoppingPolicy):
    def __init__(self, config: AttackConfig, tau: int) -> None:
        self.config, self.tau = config, tau

    def select_stopped(self, batch: dac.Batch, level: int) -> StopDecision:
        """Stop each sample `tau` steps after its first misclassification."""
        return StopDecision(batch.fooled, final_level=min(level + self.tau, self.config.max_level))


torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
x, y = images.float() / 16, labels
model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
curriculum = dac.Curriculum(dac.PGD(model, eps=0.1, alpha=0.025), rule=FriendlyRule())
for rows in torch.randint(1400, (150, 64)):
    optimizer.zero_grad()
    dac.objectives.adversarial_ce(model(curriculum(x[rows], y[rows])), y[rows]).backward()
    optimizer.step()
    curriculum.step()

result = dac.evaluate(model, x[-100:], y[-100:], eps=0.1)
print(result)
