from raypipe.tasks.common.language_model import LanguageModel  # noqa: F401  SHIM
