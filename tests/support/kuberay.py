"""The schema of KubeRay's RayService CRD: each field that versions 1.6 and 1.7 both have.

It has the CRD's names, types, required fields and allowed values. The parts that the CRD takes from
Kubernetes are checked against Kubernetes' own schema.
"""

from typing import Annotated, Literal

import kubernetes_validate
from pydantic import AfterValidator, BaseModel, Field


def _kubernetes(kind, place=lambda value: value):
    """A part of an object of that kind. `place` builds the object around it."""

    def check(value):
        whole = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"}} | place(value)
        try:
            kubernetes_validate.validate(whole, "1.34", strict=True)
        except kubernetes_validate.ValidationError as error:
            raise ValueError(error.message) from error
        return value

    return Annotated[dict | list, AfterValidator(check)]


def _of_container(name, place=lambda value: value):
    return _kubernetes("Pod", lambda v: {"spec": {"containers": [{"name": "a", name: place(v)}]}})


PodTemplate, Service = _kubernetes("Pod"), _kubernetes("Service")
Credential = _of_container("env", lambda value: [{"name": "a"} | value])
Manager = Literal["ray.io/kuberay-operator", "kueue.x-k8s.io/multikueue"]
Strings = dict[str, str]


class Strict(BaseModel, extra="forbid", strict=True):
    """A field with a default is optional."""


class Auth(Strict):
    enableK8sTokenAuth: bool = None
    mode: Literal["disabled", "token"] = None
    secretName: str = None


class Autoscaler(Strict):
    env: _of_container("env") = None
    envFrom: _of_container("envFrom") = None
    idleTimeoutSeconds: int = None
    image: str = None
    imagePullPolicy: str = None
    resources: _of_container("resources") = None
    securityContext: _of_container("securityContext") = None
    upscalingMode: Literal["Default", "Aggressive", "Conservative"] = None
    version: Literal["v1", "v2"] = None
    volumeMounts: _of_container("volumeMounts") = None


class FaultTolerance(Strict):
    redisAddress: str
    externalStorageNamespace: str = None
    redisPassword: Credential = None
    redisUsername: Credential = None


class Group(Strict):
    template: PodTemplate
    labels: Strings = None
    rayStartParams: Strings = None
    resources: Strings = None


class HeadGroup(Group):
    enableIngress: bool = None
    headService: Service = None
    serviceType: str = None


class ScaleStrategy(Strict):
    workersToDelete: list[str] = None


class WorkerGroup(Group):
    groupName: str
    maxReplicas: int
    minReplicas: int
    idleTimeoutSeconds: int = None
    numOfHosts: int = None
    replicas: int = None
    scaleStrategy: ScaleStrategy = None
    suspend: bool = None


class ClusterUpgrade(Strict):
    type: Literal["Recreate", "None"] = None


class Cluster(Strict):
    headGroupSpec: HeadGroup
    authOptions: Auth = None
    autoscalerOptions: Autoscaler = None
    enableInTreeAutoscaling: bool = None
    gcsFaultToleranceOptions: FaultTolerance = None
    headServiceAnnotations: Strings = None
    managedBy: Manager = None
    rayVersion: str = None
    suspend: bool = None
    upgradeStrategy: ClusterUpgrade = None
    workerGroupSpecs: list[WorkerGroup] = None


class StepwiseUpgrade(Strict):
    gatewayClassName: str
    intervalSeconds: int
    stepSizePercent: int
    maxSurgePercent: int = None


class ServiceUpgrade(Strict):
    clusterUpgradeOptions: StepwiseUpgrade = None
    type: str = None


class Spec(Strict):
    rayClusterConfig: Cluster
    deploymentUnhealthySecondThreshold: int = None
    excludeHeadPodFromServeSvc: bool = None
    managedBy: Manager = None
    rayClusterDeletionDelaySeconds: int = Field(None, ge=0)
    serveConfigV2: str = None
    serveService: Service = None
    serviceUnhealthySecondThreshold: int = None
    upgradeStrategy: ServiceUpgrade = None


class RayService(Strict):
    apiVersion: Literal["ray.io/v1"]
    kind: Literal["RayService"]
    metadata: _kubernetes("Pod", lambda value: {"metadata": value})
    spec: Spec
