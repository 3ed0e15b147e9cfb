"""A partner site, which keeps its own images and sets its own limits in site.toml.

`worker` is the process that `fedsight join` keeps running. `answering` receives each message, asks
for the administrator's `approval`, and logs each reply. `work` checks the request against `limits`
and passes it to the handlers that a simulated site uses. `storage` holds what the site keeps.
Throughout, `home` is the folder that holds site.toml.
"""
