"""MOCAT's training loop, which fits many members in one batch, such as all folds of a trial."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.adam import adam

from mocat_mlops.models.mocat.batches import BatchSampler, Member, RandomSource
from mocat_mlops.models.mocat.layers import Dropout, Linear
from mocat_mlops.models.mocat.network import MocatNetwork
from mocat_mlops.models.mocat.stepping import reserve_device, run_steps
from mocat_mlops.outcomes.objective import Objective
from mocat_mlops.settings.models import MocatSettings

CONFNET_STEPS = 30
CONFNET_BATCHES = 6
WARM_UP_FRACTION = 0.3  # of the steps
WEIGHT_SETTING_BY_TERM = {
    "reconstruction": "lambda1",
    "auxiliary": "lambda2",
    "fusion": "lambda3",
    "confidence": "lambda4",
    "distillation": "teacher_weight",
}
# The members of one network may differ in these settings, and must agree in the rest.
PER_MEMBER_SETTINGS = {
    *WEIGHT_SETTING_BY_TERM.values(),
    "noise",
    "unit_dropout",
    "view_dropout",
    "weight_decay",
    "weighting_power",
    "teacher_sparsity",
    "members",
}

LossCurves = dict[str, Tensor]  # by term, [members, steps]
# Called before each step, with the step's index. It may raise an exception to stop the fit.
StepCallback = Callable[[int, MocatNetwork], None]


def get_shared_settings(settings: MocatSettings) -> tuple[object, ...]:
    """Return the values of the settings in which the members of one network must agree."""
    names = [name for name in MocatSettings.get_setting_specs() if name not in PER_MEMBER_SETTINGS]
    return tuple(getattr(settings, name) for name in names)


def fit_network(
    members: Sequence[Member],
    objective: Objective,
    seed: int,
    device: str,
    step_callback: StepCallback = lambda *_: None,
) -> tuple[MocatNetwork, LossCurves]:
    """Train a network on `device`, and return it on the CPU with its loss curves."""
    with reserve_device(device, seed) as generator:
        random_source = RandomSource(generator, seed, device)
        return _fit_members(members, objective, random_source, step_callback)


def _fit_members(
    members: Sequence[Member],
    objective: Objective,
    random_source: RandomSource,
    step_callback: StepCallback,
) -> tuple[MocatNetwork, LossCurves]:
    first_dataset, settings, _ = members[0]
    encoded_by_id = {}
    for member in members:
        if id(member) not in encoded_by_id:
            targets = objective.encode_network_targets(member.dataset.y)
            encoded_by_id[id(member)] = member._replace(dataset=member.dataset._replace(y=targets))
    sampler = BatchSampler([encoded_by_id[id(member)] for member in members], random_source)
    widths = [view.shape[1] for view in first_dataset.views]
    network = MocatNetwork(settings, widths, objective.outcome.output_count, len(members))
    network.to(random_source.device)
    dropouts = [layer for layer in network.modules() if isinstance(layer, Dropout)]
    for layer in network.modules():
        if isinstance(layer, Linear):
            layer.initialise_weights(random_source.generator)
    draw_mask = random_source.build_mask_sampler(sampler.stack_setting("unit_dropout")[:, 0])
    for layer in dropouts:
        layer.mask = draw_mask
    curves = _fit_jointly(network, sampler, objective, settings, step_callback)
    for layer in dropouts:
        del layer.mask
    network.eval()
    if settings.confnet:
        curves["confnet"] = _fit_confnet(network, sampler, objective, settings)
    return network.cpu().requires_grad_(False), curves


class _Adam:
    """torch's functional Adam. `torch.optim.Adam` imports the compiler, which takes over 1 s.

    The parameters become views of one vector, as Adam has a fixed cost for each tensor.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self._vector = parameters_to_vector(self.parameters).detach()
        vector_to_parameters(self._vector, self.parameters)
        self._gradient, self._first_moment, self._second_moment = self._vector.new_zeros(
            3, len(self._vector)
        )
        chunks = self._gradient.split([parameter.numel() for parameter in self.parameters])
        self._gradient_views = list(map(Tensor.view_as, chunks, self.parameters, strict=True))
        self._step_count = self._vector.new_zeros(())

    def apply_gradients(self, gradients: Sequence[Tensor], learning_rate: float | Tensor) -> None:
        torch._foreach_copy_(self._gradient_views, list(gradients))
        adam(
            params=[self._vector],
            grads=[self._gradient],
            exp_avgs=[self._first_moment],
            exp_avg_sqs=[self._second_moment],
            max_exp_avg_sqs=[],
            state_steps=[self._step_count],
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0.0,
            lr=learning_rate,
            fused=True,
            amsgrad=False,
            maximize=False,
        )


def _compute_one_cycle_factor(progress: float) -> float:
    """Return the learning rate as a fraction of its peak: from 1/25 up to 1, then down to 0."""
    if progress < WARM_UP_FRACTION:
        return 1 - 0.96 * math.cos(math.pi / 2 * progress / WARM_UP_FRACTION) ** 2
    return math.cos(math.pi / 2 * (progress - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION)) ** 2


def _fit_jointly(
    network: MocatNetwork,
    sampler: BatchSampler,
    objective: Objective,
    settings: MocatSettings,
    step_callback: StepCallback,
) -> LossCurves:
    """Train all of `network` on the weighted sum of the loss terms."""
    weights = {
        term: sampler.stack_setting(name).flatten() for term, name in WEIGHT_SETTING_BY_TERM.items()
    }
    weights[objective.loss_term] = 1 - weights["distillation"]
    noise = sampler.stack_setting("noise")
    weight_decay = sampler.stack_setting("weight_decay")[:, 0]
    optimiser = _Adam(network.parameters())
    term_names: list[str] = []
    parameters_by_member = [
        parameter.detach().view(network.members, -1) for parameter in optimiser.parameters
    ]

    def run_step(learning_rate: float | Tensor) -> Tensor:
        terms = network.compute_losses(
            sampler.draw_batch(noise), objective, settings.label_smoothing
        )
        term_names[:] = terms
        losses = torch.stack(list(terms.values()))
        total = (losses * torch.stack([weights[name] for name in terms])).sum(0, keepdim=True)
        gradients = torch.autograd.grad(total.sum(), optimiser.parameters)
        # AdamW's decay is applied here, because torch cannot vary it by member.
        decay_factor = 1 - learning_rate * weight_decay
        torch._foreach_mul_(parameters_by_member, [decay_factor] * len(parameters_by_member))
        optimiser.apply_gradients(gradients, learning_rate)
        return torch.cat([losses, total]).detach()

    learning_rates = [
        settings.learning_rate * _compute_one_cycle_factor(step / settings.steps)
        for step in range(settings.steps)
    ]
    history = run_steps(
        run_step, learning_rates, sampler.device, lambda step: step_callback(step, network)
    )
    curves = torch.stack(history, 2).cpu()
    if not curves.isfinite().all():
        raise FloatingPointError("the loss is no longer finite; lower learning_rate")
    return dict(zip([*term_names, "total"], curves, strict=True))


def _fit_confnet(
    network: MocatNetwork, sampler: BatchSampler, objective: Objective, settings: MocatSettings
) -> Tensor:
    """Refit ConfNet with the other layers frozen, and return its loss [members, steps].

    The noise is increased so that the classifier makes errors for ConfNet to learn from.
    """
    assert network.confnet is not None
    noise = (1.5 * sampler.stack_setting("noise")).clamp(min=2)
    examples = []
    with torch.no_grad():
        for _ in range(CONFNET_BATCHES):
            batch = sampler.draw_batch(noise)
            activations = network.forward(batch.inputs)
            target = objective.compute_confidence_target(activations.outputs, batch.y)
            examples.append((activations.attended, target))
    optimiser = _Adam(network.confnet.parameters())
    history = []
    for step in range(CONFNET_STEPS):
        attended, target = examples[step % CONFNET_BATCHES]
        loss = (network.predict_confidence(attended) - target).square().mean(1)
        gradients = torch.autograd.grad(loss.sum(), optimiser.parameters)
        optimiser.apply_gradients(gradients, settings.learning_rate)
        history.append(loss.detach())
    return torch.stack(history, 1).cpu()
