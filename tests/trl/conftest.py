import os

# TRL reports each trainer that is built, unless this is set before it is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
