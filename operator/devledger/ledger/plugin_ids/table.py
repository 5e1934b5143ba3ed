"""The ID schemes of the device plugins that devledger knows."""

from devledger.ledger.plugin_ids.aliyun import AliyunScheme
from devledger.ledger.plugin_ids.functions import IntelScheme, KubeVirtScheme, PciAddressScheme
from devledger.ledger.plugin_ids.gdp import GenericDevicePluginScheme
from devledger.ledger.plugin_ids.gpus import GkeScheme, NvidiaScheme
from devledger.ledger.plugin_ids.hami import HamiScheme
from devledger.ledger.plugin_ids.scheme import IdScheme

# The resolver tries the schemes in this order, and the first that recognises an ID decides.
ID_SCHEMES: tuple[type[IdScheme], ...] = (
    PciAddressScheme,  # 0000:3b:00.1, amdgpu_xcp_3
    IntelScheme,  # card1-0, accel0-0
    KubeVirtScheme,  # 42. It precedes NVIDIA's scheme, in which a number is a GPU's index.
    GenericDevicePluginScheme,  # 40 hexadecimal digits
    HamiScheme,  # GPU-<uuid>-3. It precedes NVIDIA's scheme, which takes all that starts with GPU- for a UUID.
    AliyunScheme,  # GPU-<uuid>-_-3. It precedes NVIDIA's scheme for the same reason.
    GkeScheme,  # nvidia0, nvidia0/gi7, nvidia0/vgpu1
    NvidiaScheme,  # GPU-<uuid>, GPU-<uuid>::3, MIG-<uuid>, 0
)
