# Stands in for the manylinux image where no registry can be reached; `nox -s base_image` builds it.
# It needs no compiler, because the build brings its pinned one.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
ARG PYTHON_VERSION

# git names the version when cibuildwheel is given a checkout.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -r /var/lib/apt/lists

# cibuildwheel looks for interpreters under these names, and runs its own helpers with cp39's.
RUN tag="cp$(echo "${PYTHON_VERSION}" | tr -d .)" \
    && "python${PYTHON_VERSION}" -m venv "/opt/python/${tag}-${tag}" \
    && ln -s "${tag}-${tag}" /opt/python/cp39-cp39
