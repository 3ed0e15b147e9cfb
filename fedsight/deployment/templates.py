"""The text in a new kit."""

from importlib.metadata import version

from fedsight.deployment.credentials import KEYGEN
from fedsight.runtime.flower_version import DEPLOYED_FLOWER

_SERVER_GUIDE = """\
# The server's kit

Keep this folder private: `ca.key` and `server.pem` let their holder pose as your server.

1. On the server, install nginx (`apt install nginx`) and fedsight {version}, from its clone or
   git URL. Tell the sites where to get it.

       pip install /path/to/fedsight '{flower}'

2. Let the sites reach the host and port in `federation.toml`. Open no other port.
3. In this folder, start the server, and leave it running:

       fedsight serve .

4. Send each site its own folder from `../sites`, by a route that you would trust with a password.
   The server prints a line as each one joins.
5. On the same machine, start a run:

       fedsight submit . --method ga --out ~/runs/first

   `fedsight status .` shows the sites, the runs and whom they wait for. `fedsight cancel .` stops
   the running run, which you can then resume.

Only this folder's owner, and root, can submit a run. Sites run only the fedsight that they have
installed, so they need the same version as the server.

`fedsight provision .` lists the sites, and says when the certificate expires. Its `--help` says how
to add or revoke a site, renew the certificate or move the server. Flower's and nginx's own messages
are in `flower.log`.

{service}"""

_SITE_GUIDE = """\
# The kit of {name}

This folder lets your site help to train an image classifier. Your images stay on your machine.
Keep the folder private: `site.key` lets its holder pose as your site.

## Joining

1. Install fedsight {version}, from the clone or git URL that the server's operator gives you.
   It needs Linux and Python 3.11 or newer.

       pip install /path/to/fedsight '{flower}'

2. In `site.toml`, set `data` to your images. That file also limits what your site sends.
3. In this folder, run this, and leave it running:

       fedsight join .

It connects out to the address in `server.toml`, and opens no port to the network. It waits for
runs, and finds the server again after an outage. Ctrl-C stops it. If the server refuses your
site, it says why, and what to do. If your network has a proxy, name it first:

    export HTTPS_PROXY=http://proxy.example.org:3128

Your site runs only the fedsight that you installed, and never code from the server. Even so,
start it as a user who can read the images and little else.

## Approving each run

With `approve-runs = true` in `site.toml`, each run waits for you. This shows what it would send,
and how to approve or decline it:

    fedsight approve .

## A key of your own

A kit has no `site.key` if you sent the operator a public key: put its private half here under
that name. To make a pair, or to replace the key that came with the kit, run this in this folder:

    {keygen}

Send `site.key.pub` to the operator, and never `site.key`.

## What appears here

| Path | What it holds |
|---|---|
| `models/` | The finished model of each run. Use one with `fedsight predict` |
| `sent.jsonl` | Everything that your site has sent: its run, kind, shape and size |
| `received/` | The public images that the server sent for a FedQ run |
| `masked-sums/` | The sums that your site took part in. Keep it: it guards against repeats |
| `private-summaries/` | What was sent under a privacy budget. Keep it: it counts what is spent |
| `flower.log` | The whole log, for when something goes wrong. It may name your images |

{service}"""

_SERVICE = """\
## Keeping it running

The command ends with its terminal. To outlast that, and a reboot, give it to systemd:

    [Unit]
    Wants=network-online.target
    After=network-online.target remote-fs.target

    [Service]
    User=THE-OWNER-OF-THIS-FOLDER{environment}
    ExecStart=/path/to/bin/fedsight {command} /path/to/this/folder
    Restart=on-failure
    RestartSec=10
    RestartPreventExitStatus=2

    [Install]
    WantedBy=multi-user.target
"""

_SITE_FILE = """\
# This site's own choices. No run can loosen them, or point at another folder.
# Paths start at this file's folder. To use a setting, take away the # before it.
format-version = 1

# The server knows this site's key under this name, so leave it as it is.
name = "{name}"

# Your images: a folder with a folder for each class, or a CSV or Excel list of paths and labels.
data = "images"

# For such a list: its columns, if their titles are not recognised, and the folder of its images.
# path-column = "Image_filename"
# label-column = "Classification"
# group-column = "CaseID"
# split-column = "none"
# site-column = "none"
# image-root = "scans"
# The encoding of a CSV file that is not Unicode. Unset: detected.
# encoding = "cp1250"
# For several findings in an image: the columns of those that you label, or else what stands
# between them in the label's cell. A -1 in such a column is unknown, present or absent.
# label-columns = ["Effusion", "Mass"]
# label-separator = "|"
# uncertain-as = "unknown"

# Other names for your classes, where the federation's differ, and classes to leave out.
# rename-classes = {{ gutartig = "benign" }}
# drop-classes = ["unclear"]

# Wait with each run until you approve it with `fedsight approve`, which shows what it would send.
# approve-runs = true

# Only test the model here, and never train on these images.
# evaluation-only = true

# Where to compute: "cpu", "cuda", or "auto" for CUDA where there is one.
# device = "auto"

# The pretrained encoder. Unset: the one that the run names, downloaded on first use.
# With no internet here, fill a folder elsewhere with `hf download NAME --local-dir encoder`,
# copy it into this kit, and name it:
# encoder = "./encoder"
# For FedQ, a model of your own can take its place, with its weights and the side of its input:
# factory = "package.module:function"
# weights = "weights.safetensors"
# image-size = 224
# If the model's own files do not say how it is built and used:
# arguments = {{ init_values = 1e-5 }}
# mean = [0.485, 0.456, 0.406]
# std = [0.229, 0.224, 0.225]
# pooling = "class"

# The published models that a run may have this site download and load. Unset: a short list
# of well-known ones.
# models = ["google/siglip-base-patch16-224", "timm/resnet18.a1_in1k"]

# The methods that this site takes part in. ga and plain send a trained model every round, and
# fedq sends one summary of each class.
# methods = ["ga", "plain", "fedq"]

# The kinds of summary that this site sends. Unset: any. Without "transport" it also withholds the
# sums of its features, which the default recipe of ga and plain needs.
# readouts = ["prototype", "moments"]

# Under ga and plain, this site sends weights and sums only masked, so that the server learns just
# a total over two sites or more. A number raises that, and rules out fedq. false allows runs
# without masks, which the bases scaffold, fednova and fedcsa need.
# secure-aggregation = 3

# Leave out, of training and of summaries, any class that has fewer training images. Unset: 5.
# min-class-images = 10

# The manifest's columns by which a run may ask for counts, or [] for none. Unset: any column.
# subgroup-columns = ["sex", "age"]

# Send only FedQ summaries that are differentially private, at this epsilon and delta or lower.
# This rules out min-class-images and evaluation-only.
# epsilon = 4.0
# delta = 1e-5
# The most epsilon to spend over all runs. Unset: epsilon, which is one run.
# epsilon-budget = 8.0
"""


def server_guide() -> str:
    """Return the one page that the server's operator needs."""
    return _SERVER_GUIDE.format(**_common_parts("serve"))


def site_guide(name: str) -> str:
    """Return the one page that a site's administrator needs."""
    return _SITE_GUIDE.format(name=name, keygen=KEYGEN, **_common_parts("join"))


def _common_parts(command: str) -> dict[str, str]:
    proxy = "\n    # Environment=HTTPS_PROXY=http://proxy.example.org:3128"
    service = _SERVICE.format(command=command, environment=proxy if command == "join" else "")
    return {"version": version("fedsight"), "flower": DEPLOYED_FLOWER, "service": service}


def site_file(name: str) -> str:
    """Return a site.toml that shows every key."""
    return _SITE_FILE.format(name=name)
