import pytest

from puna.kernels.cpu.recorder import CpuRecorder

COMMANDS = {"run": ("-p", "hi", "-n", 2), "bench": ("-p", 4, "-n", 2, "-r", 1)}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("flags", "types"),
    [(("-ctk", "q8_0", "-ctv", "q4_0"), ("q8_0", "q4_0")), (("-ctv", "BF16"), ("f16", "bf16"))],
    ids=["both", "values"],
)
def test_the_flags_reach_the_cache(puna, tiny, monkeypatch, command, flags, types):
    recorded, attend = set(), CpuRecorder.attend

    def watch(recorder, out, qkv, attention, *rest):
        recorded.add((attention.key_type.name, attention.value_type.name))
        attend(recorder, out, qkv, attention, *rest)

    monkeypatch.setattr(CpuRecorder, "attend", watch)
    assert puna(command, "-m", tiny, *COMMANDS[command], *flags).code == 0
    assert recorded == {types}
