import sys
from pathlib import Path

from exporting.building import succeed
from support import program

EXAMPLE = Path(__file__).parents[2] / "examples" / "forces"


def test_the_exported_forces_conserve_energy(tmp_path):
    succeed(sys.executable, EXAMPLE / "potential.py", tmp_path / "model")
    succeed(program("cmake"), "-S", EXAMPLE, "-B", tmp_path / "build", f"-DMODELS={tmp_path / 'model'}")
    succeed("cmake", "--build", tmp_path / "build")
    assert succeed(tmp_path / "build" / "simulate").endswith("energy is conserved\n")
