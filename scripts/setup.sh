#!/usr/bin/env bash
# Installs what is missing for one make target. Run from the repository root.
#
#   setup.sh venv     a compiler and OpenSSL's headers; .venv with the dependencies and tools
#   setup.sh cpp      what plain CMake and the C++ tests need
#   setup.sh fuzz     a recent clang with libFuzzer, which build/fuzz-compiler/clang++ then names
#   setup.sh data     Fashion-MNIST, where apt has it
#   setup.sh browser  Chromium, for the tests of the report
#   setup.sh mpi      Open MPI, for the tests under mpirun and the all-reduce benchmark
#   setup.sh horovod  real Horovod in build/horovod, for the benchmark against it
#   setup.sh flower   Flower in build/flower, for the benchmark against it
#   setup.sh network  the tools for network namespaces
#   setup.sh cluster  those, Slurm, an ssh server and Ray
set -euo pipefail

python=${PYTHON:-python3}

apt_get() {
  local sudo=()
  ((EUID == 0)) || sudo=(sudo)
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends "$@"
}

is_installed() {
  [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# Each argument is a package, or alternatives such as "a|b", of which the first on offer is taken.
require_packages() {
  local missing=() chosen=() choices package
  if ! command -v apt-get >/dev/null; then
    echo "There is no apt here. Going on in the hope that you have: $*" >&2
    return
  fi
  for choices in "$@"; do
    for package in ${choices//|/ }; do
      is_installed "$package" && continue 2
    done
    missing+=("$choices")
  done
  ((${#missing[@]})) || return 0

  echo "Installing with apt: ${missing[*]}"
  apt_get update || echo "Going on with the package lists at hand." >&2
  for choices in "${missing[@]}"; do
    for package in ${choices//|/ }; do
      apt-get --simulate install "$package" &>/dev/null && break
    done
    chosen+=("$package")
  done
  apt_get install "${chosen[@]}"
}

python_can_build() {
  "$python" -c 'import ensurepip, os, sysconfig
os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null
}

set_up_venv() {
  local packages=(g++ libssl-dev)
  python_can_build || packages+=(ca-certificates python3-dev python3-venv)
  require_packages "${packages[@]}"

  if [[ ! -x .venv/bin/python ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "Ripstop needs Python 3.11 or later, and $python is $("$python" -V)." >&2
      echo "Name another: make PYTHON=python3.12" >&2
      exit 1
    fi
    "$python" -m venv .venv
  fi
  [[ -x .venv/bin/uv ]] || .venv/bin/python -m pip install --quiet uv

  # uv unpacks PyTorch many times faster than pip, but reads none of pip's settings, so pip takes
  # over if it fails. Without bytecode, each new worker would spend seconds compiling PyTorch.
  .venv/bin/uv pip install --python .venv --compile-bytecode -r pyproject.toml --group dev && return
  .venv/bin/python -m pip install --quiet 'pip>=25.1'
  .venv/bin/python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    .venv/bin/python -m pip install --group dev -r /dev/stdin
}

# The tests use /usr/bin/chromium if it exists, and otherwise Playwright's own build. Ubuntu's is a
# snap, which neither runs in a container nor sees the tests' files.
set_up_browser() {
  [[ -x /usr/bin/chromium ]] && return
  if ! command -v apt-get >/dev/null; then
    .venv/bin/python -m playwright install --only-shell chromium
  elif ! grep -qi ubuntu /etc/os-release; then
    require_packages chromium fonts-dejavu-core
  elif [[ ! .venv/.browser -nt .venv/.ready ]]; then
    .venv/bin/python -m playwright install --with-deps --only-shell chromium
    touch .venv/.browser
  fi
}

# Horovod no longer builds, so this takes conda-forge's last build, with its own Python and PyTorch.
set_up_horovod() {
  [[ -x build/horovod/bin/horovodrun ]] && return
  local conda
  if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
    echo "Real Horovod comes from conda-forge. Install micromamba, mamba or conda first." >&2
    exit 1
  fi
  "$conda" create --yes --quiet --prefix "$PWD/build/horovod" --override-channels -c conda-forge \
    'horovod=0.28.1=cpu_mpi_mpich*' python=3.9 'pytorch=2.1.2=cpu*' 'numpy<2'
}

# In an environment of its own, since it pins packages that TensorFlow pins too.
set_up_flower() {
  [[ -x build/flower/bin/flwr ]] && return
  "$python" -m venv build/flower
  build/flower/bin/python -m pip install --quiet 'flwr==1.42.*'
}

# The runtime must be that of the compiler's own version.
set_up_fuzz() {
  local version compiler
  require_packages 'libclang-rt-19-dev|libclang-rt-18-dev|libclang-rt-16-dev'
  for version in 19 18 16; do
    is_installed "libclang-rt-$version-dev" || continue
    require_packages "clang-$version" "llvm-$version" # The second has the symbolizer.
    compiler=clang++-$version
    break
  done
  mkdir -p build/fuzz-compiler
  ln -sf "$(command -v "${compiler:-clang++}")" build/fuzz-compiler/clang++
}

case ${1:-} in
  venv) set_up_venv ;;
  cpp) require_packages 'libboost1.81-dev|libboost-dev' libfmt-dev libgmock-dev libgtest-dev zlib1g-dev ;;
  fuzz) set_up_fuzz ;;
  data) require_packages dataset-fashion-mnist || echo "torchvision will download the data." >&2 ;;
  browser) set_up_browser ;;
  mpi) require_packages openmpi-bin ;;
  horovod) set_up_horovod ;;
  flower) set_up_flower ;;
  network) require_packages iproute2 nftables ;;
  cluster)
    require_packages iproute2 nftables munge openssh-client openssh-server slurm-client slurmctld slurmd
    .venv/bin/uv pip install --quiet --python .venv --group cluster
    ;;
  *) echo "usage: $0 venv|cpp|fuzz|data|browser|mpi|horovod|flower|network|cluster" >&2 && exit 2 ;;
esac
