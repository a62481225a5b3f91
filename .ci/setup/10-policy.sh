# The licences and sources of the dependencies, by deny.toml.
DENY="$TOOLS/cargo-deny-0.19.0"
if [ ! -x "$DENY/bin/cargo-deny" ]; then
    micromamba create --quiet --yes --prefix "$DENY" --channel conda-forge cargo-deny=0.19.0
fi
"$DENY/bin/cargo-deny" --locked check licenses bans sources

# CI builds with the lowest version of Rust that the crates claim, which is what checks that claim.
lowest="$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
if [[ "$(rustc --version)" != "rustc $lowest."* ]]; then
    echo "rust-version is $lowest, but this is $(rustc --version), so the lowest version goes unchecked" >&2
    [ -z "${CI:-}" ] || exit 1
fi
