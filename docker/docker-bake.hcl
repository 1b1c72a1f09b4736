# From the repository's root, with one wheel in dist/:
#   docker buildx bake --file versions.json --file docker/docker-bake.hcl

variable "TORCH_BUILD" {
  description = "Which lock supplies torch: cuda or cpu"
  default     = "cuda"
}

variable "BASE_IMAGE" {
  description = "A Debian-like image with the pinned Python"
  default     = "python:${PYTHON_VERSION}-slim"
}

variable "WHEEL" {
  description = "The wheel to install, relative to the repository's root"
  default     = "dist/*.whl"
}

group "default" {
  targets = ["runtime", "test"]
}

target "image" {
  matrix     = { stage = ["runtime", "test"] }
  name       = stage
  context    = "."
  dockerfile = "docker/Dockerfile"
  target     = stage
  platforms  = ["linux/amd64"]
  tags       = ["pinion-${stage}"]
  args = {
    BASE_IMAGE     = BASE_IMAGE
    LOCK           = "${stage}-${TORCH_BUILD}"
    PYTHON_VERSION = PYTHON_VERSION
    TORCH_VERSION  = TORCH_VERSION
    WHEEL          = WHEEL
  }
}
