import subprocess
import sys


def test_the_bridge_names_the_missing_mcp_extra():
    code = "import sys; sys.modules['mcp'] = None; from reach.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", code, "mcp"], capture_output=True, text=True)
    assert process.returncode == 1 and "reach-bus[mcp]" in process.stderr


def test_help_imports_no_command_module():
    code = (
        "import sys; from reach.cli.main import reach; reach(['--help'], standalone_mode=False); "
        "print(sorted(name for name in sys.modules if name.startswith(('reach.cli.', 'pydantic'))))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "['reach.cli.main']"
