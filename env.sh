# Source this from bash or zsh, after `make setup`. It activates .venv and points `flwr` at a
# Flower home inside this checkout, for this shell only. ~/.flwr is not touched.

_checkout=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" >/dev/null && pwd)
if [ -f "$_checkout/.venv/bin/activate" ]; then
    . "$_checkout/.venv/bin/activate"
    eval "$(python -m fedsight.runtime.checkout "$_checkout" env)"
    unset _checkout
else
    echo "There is no .venv in $_checkout. Run 'make setup' there first." >&2
    unset _checkout
    return 1
fi
