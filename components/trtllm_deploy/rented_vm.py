"""A GPU machine rented from Massed Compute."""

from collections.abc import Mapping, Sequence

import pulumi
import pydantic

from ._steps import console
from ._steps.engine_version import require_recent_pulumi
from ._steps.provided import Provided
from ._steps.step import combine
from .providers.base import stack_name
from .providers.massed_compute import (
    MACHINE,
    BootProvider,
    InstanceProvider,
    LeaseProvider,
    MeterProvider,
)
from .settings import MassedCompute
from .settings.secrets import clean_secret


class _Boot(Provided):
    ssh: pulumi.Output[str]
    hourly_price: pulumi.Output[float | None]


class _Meter(Provided):
    launched_at: pulumi.Output[str | None]


class RentedVm(pulumi.ComponentResource):
    """A VM that `up` launches and `destroy` terminates. It bills for all the time in between.

    Changing the product, image or region replaces the VM and erases its disk.
    """

    ssh: pulumi.Output[str]
    """`user@address`, known once sshd answers."""
    hourly_price: pulumi.Output[float | None]
    """In US dollars, if the API gives one."""
    launched_at: pulumi.Output[str | None]
    """In ISO 8601 and UTC, if the API gives it."""
    uuid: pulumi.Output[str]
    """Unique to each VM, unlike its address, which the vendor reuses."""

    def __init__(
        self,
        name: str,
        *,
        machine: pulumi.Input[MassedCompute],
        token: pulumi.Input[str],
        private_key: pulumi.Input[str] | None = None,
        public_keys: pulumi.Input[Sequence[pulumi.Input[str]]] = (),
        opts: pulumi.ResourceOptions | None = None,
    ) -> None:
        """`public_keys` adds to the machine's. Use it for a key that another resource makes: a
        `machine` that is unknown in a preview is shown as replacing the VM.
        """
        require_recent_pulumi()
        super().__init__("trtllm:index:RentedVm", name, None, opts)
        child = pulumi.ResourceOptions(parent=self, additional_secret_outputs=["token"])
        wanted = combine(_checked_machine, machine)
        account = {"token": _checked_secret("token", "massedComputeToken", token)}
        order = {
            "product": wanted.product,
            "image": wanted.image,
            "region": wanted.region,
            "max_hourly_price": wanted.max_hourly_price,
        }
        label = {"label": wanted.apply(lambda known: known.name or name)}
        lease = Provided(LeaseProvider, f"{name}-lease", account | order | label, child)
        launch = {
            "lease": lease.id,
            "public_keys": combine(_all_public_keys, wanted, public_keys),
            "private_key": _checked_secret("private_key", "sshPrivateKey", private_key),
        }
        instance = Provided(InstanceProvider, f"{name}-instance", account | order | launch, child)
        wait = {"lease": lease.id, "uuid": instance.id, "ssh": None, "hourly_price": None}
        boot = _Boot(BootProvider, f"{name}-boot", account | wait, child)
        times = {"uuid": boot.id, "launched_at": None}
        meter = _Meter(MeterProvider, f"{name}-meter", account | times, child)
        self.ssh, self.hourly_price = boot.ssh, boot.hourly_price
        # It depends on the lease too, whose delete tells a host's cleanup that the VM is ending.
        self.uuid = combine(lambda uuid, _: str(uuid), instance.id, lease.id)
        self.launched_at = meter.launched_at
        self.register_outputs({"ssh": self.ssh, "hourly_price": self.hourly_price})
        combine(self._warn_if_above, wanted.max_hourly_price, self.hourly_price)

    def _warn_if_above(self, limit: float | None, price: float | None) -> None:
        if limit and price and price > limit:
            console.warn(
                f"The running VM costs ${price:.2f} an hour, above maxHourlyPrice, which only "
                "refuses a launch. It bills until `pulumi destroy`.",
                self,
            )


def keeping_vms(machines: Mapping[str, MassedCompute]) -> dict[str, pulumi.ResourceOptions]:
    """For all of a stack's VMs by name, options with which a renamed one keeps its disk.

    A new name takes over a VM of the same kind whose name has gone.
    """
    rented = _rented()
    unnamed = [name for name in rented if name not in machines]
    options = {name: pulumi.ResourceOptions() for name in machines}
    for name in (each for each in machines if each not in rented):
        kind = [getattr(machines[name], key) for key in MACHINE]
        if former := next((each for each in unnamed if rented[each] == kind), None):
            unnamed.remove(former)
            options[name] = pulumi.ResourceOptions(aliases=[pulumi.Alias(name=former)])
    return options


def _rented() -> dict[str, list[object]]:
    """The kind of each VM in the state. The stack's outputs would miss those of a failed `up`."""
    state = pulumi.runtime.invoke(
        "pulumi:pulumi:readStackResourceOutputs", {"stackName": stack_name()}
    ).value
    return {
        urn.rpartition("::")[2].removesuffix("-lease"): [each["outputs"][key] for key in MACHINE]
        for urn, each in (state or {}).get("outputs", {}).items()
        if each["type"].endswith("trtllm:Lease")
    }


def _checked_machine(machine: object) -> MassedCompute:
    try:
        return MassedCompute.model_validate(machine)
    except pydantic.ValidationError as invalid:
        faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in invalid.errors()]
        raise console.refusal("RentedVm: " + "; ".join(faults)) from None


def _all_public_keys(machine: MassedCompute, more: Sequence[str]) -> list[str]:
    return machine.public_keys + _checked_machine(dict(machine, public_keys=more)).public_keys


def _checked_secret(
    argument: str, key: str, value: pulumi.Input[str] | None
) -> pulumi.Output[str] | None:
    """Checks a value as the stack file's secret `key`. A preview may run with a blank one."""

    def check(text: str) -> str:
        try:
            return text and clean_secret(key, text)
        except ValueError as error:
            raise console.refusal(f"RentedVm: {argument}: {error}") from None

    return None if value is None else pulumi.Output.secret(value).apply(check)
