"""From the flags to a `Deployment`: the model, its proved plan, the devices and the caches' sizes. No weight is loaded.

`deployment.prepare_deployment` is the way in, and calls the rest.
"""
