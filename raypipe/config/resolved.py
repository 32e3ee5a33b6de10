"""The config once the hardware is known.

A `Config` is the request, in which None means "choose for me". A launcher chooses the `Devices`, and `resolve` joins
the two. The planner's choices (cuts, placement, schedule, `agg` and recomputation) are in the `Plan` alone. They meet
the config only in `with_plan`, whose result is written to the run folder.
"""

from dataclasses import asdict, dataclass

from raypipe.config.schema import Config, DeviceType, Precision
from raypipe.errors import ConfigError
from raypipe.schedules.plan import Plan


@dataclass(frozen=True)
class Devices:
    """The devices of a run. Each field has the meaning of the setting of that name."""

    device: DeviceType
    stages: int
    replicas: int
    transport: str
    gpus_per_stage: float
    cpus_per_stage: float | None

    @staticmethod
    def of(config: Config, device: DeviceType, stages: int) -> "Devices":
        """Return `stages` devices of one type for each replica, with a transport that suits them."""
        has_own_gpus = device == "cuda" and config.gpus_per_stage > 0.5
        if config.transport == "nccl" and not has_own_gpus:
            raise ConfigError("transport=nccl needs a GPU for each stage alone. Set transport=gloo, or leave it out.")
        default_transport = "nccl" if has_own_gpus else "gloo"
        return Devices(
            device=device,
            stages=stages,
            replicas=config.replicas,
            transport=config.transport or default_transport,
            gpus_per_stage=config.gpus_per_stage,
            cpus_per_stage=config.cpus_per_stage,
        )

    @property
    def workers(self) -> int:
        """The number of actors: the stages of all replicas."""
        return self.stages * self.replicas


class ResolvedConfig(Config):
    """A config whose devices and precision are decided. This is what the planner and the stages read."""

    device: DeviceType
    stages: int
    transport: str
    precision: Precision

    @property
    def workers(self) -> int:
        """The number of actors: the stages of all replicas."""
        return self.stages * self.replicas

    @property
    def pipeline_stages(self) -> int:
        """The number of stages that one copy of the model is spread over."""
        return 1 if self.alg == "ddp" else self.stages

    def with_plan(self, plan: Plan) -> "ResolvedConfig":
        """Return the config that repeats a run exactly: this one, with the planner's choices as settings."""
        return self.with_changes(
            cuts=plan.cuts,
            placement=plan.placement,
            agg=plan.agg,
            schedule=plan.schedule,
            recompute=plan.recompute_setting,
            offload_embedding=True if plan.host_weights else self.offload_embedding,
        )


def resolve(request: Config, devices: Devices, gpus_have_bf16: bool = False) -> ResolvedConfig:
    """Return `request` on `devices`. Unless it names a precision, that is bf16 on GPUs that have it, and else fp32."""
    default_precision = "bf16" if devices.device == "cuda" and gpus_have_bf16 else "fp32"
    settings = request.explicit_settings() | asdict(devices)
    settings["precision"] = request.precision or default_precision
    return ResolvedConfig.model_validate(settings)
