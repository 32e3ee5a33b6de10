from tests.tasks.test_plain_module import SETTINGS, plain_loop  # noqa: F401  SHIM
