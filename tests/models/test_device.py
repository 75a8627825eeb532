import pytest
import torch

from longrein.models import device


@pytest.mark.parametrize(
    ("vendor", "bf16", "amx", "expected"),
    [
        ("AuthenticAMD", True, False, torch.bfloat16),
        ("AuthenticAMD", False, False, torch.float32),
        ("GenuineIntel", True, True, torch.bfloat16),
        ("GenuineIntel", True, False, torch.float32),
    ],
)
def test_a_cpu_takes_bf16_only_where_that_is_faster(monkeypatch, tmp_path, vendor, bf16, amx, expected):
    (tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(device, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert device.choose("cpu", "auto")[1] == expected
    assert device.choose("cpu", "bf16")[1] == torch.bfloat16
