"The bytes that ResNet-50 holds for the backward pass: python -m benchmarks.memory"

from dataclasses import replace

from benchmarks.workloads import Workload, resnet
from fastai_mpt.hardware.device import describe
from fastai_mpt.measure.memory import held_for_backward
from fastai_mpt.plan.options import Options
from fastai_mpt.plan.plan import Plan
from fastai_mpt.rehearsal.agreement import Agreement
from fastai_mpt.rehearsal.outside import rehearse


def main() -> None:
    with rehearse(Workload("resnet50", resnet, (32, 3, 160, 160)).learner()) as stage:
        # The bytes are the same where the type is emulated, so this needs no native one.
        plan = Plan(describe(stage.device).candidate or "bf16", channels_last=True)
        plan = Agreement(stage).repair(plan)
        exact = held_for_backward(stage, Plan())
        print(f"ResNet-50, 160 px, batch 32: fp32 holds {exact / 1e6:.0f} MB for the backward pass")
        for masters in (False, True):
            held = held_for_backward(stage, replace(plan, master_weights=masters))
            print(f"{plan.pin(Options(master_weights=masters))}: {held / 1e6:.0f} MB, {held / exact:.2f}x")


if __name__ == "__main__":
    main()
