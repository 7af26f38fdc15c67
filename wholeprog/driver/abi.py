"""The structures that the kernel driver exchanges, and how they differ between its releases."""

from __future__ import annotations

from wholeprog.driver.cstruct import I32, U8, U16, U32, U64, CType, array, blob, c_struct

# Branches whose headers these layouts were compared with.
BRANCHES = (535, 545, 550, 555, 560, 565, 570, 575, 580, 590, 595, 610)

Release = tuple[int, ...]
HANDLE, POINTER, UUID = U32, U64, blob(16)

# fmt: off
# Arguments of the ioctls themselves.
PCI_INFO = c_struct("nv_pci_info_t", domain=U32, bus=U8, slot=U8, function=U8, vendor_id=U16, device_id=U16)
CARD_INFO = c_struct(
    "nv_ioctl_card_info_t", valid=U8, pci_info=PCI_INFO, gpu_id=U32, interrupt_line=U16, reg_address=U64,
    reg_size=U64, fb_address=U64, fb_size=U64, minor_number=U32, dev_name=blob(10))
REGISTER_FD = c_struct("nv_ioctl_register_fd_t", ctl_fd=I32)
API_VERSION = c_struct("nv_ioctl_rm_api_version_t", cmd=U32, reply=U32, versionString=blob(64))
DESCRIBE = c_struct(
    "NVOS02_PARAMETERS", hRoot=HANDLE, hObjectParent=HANDLE, hObjectNew=HANDLE, hClass=U32, flags=U32,
    pMemory=POINTER, limit=U64, status=U32)
DESCRIBE_WITH_FD = c_struct("nv_ioctl_nvos02_parameters_with_fd", params=DESCRIBE, fd=I32)
FREE = c_struct("NVOS00_PARAMETERS", hRoot=HANDLE, hObjectParent=HANDLE, hObjectOld=HANDLE, status=U32)
ALLOC = c_struct(
    "NVOS21_PARAMETERS", hRoot=HANDLE, hObjectParent=HANDLE, hObjectNew=HANDLE, hClass=U32,
    pAllocParms=POINTER, paramsSize=U32, status=U32)
CONTROL = c_struct(
    "NVOS54_PARAMETERS", hClient=HANDLE, hObject=HANDLE, cmd=U32, flags=U32, params=POINTER, paramsSize=U32,
    status=U32)
MAP = c_struct(
    "NVOS33_PARAMETERS", hClient=HANDLE, hDevice=HANDLE, hMemory=HANDLE, offset=U64, length=U64,
    pLinearAddress=POINTER, status=U32, flags=U32)
MAP_WITH_FD = c_struct("nv_ioctl_nvos33_parameters_with_fd", params=MAP, fd=I32)

# Parameters of classes.
DEVICE = c_struct(
    "NV0080_ALLOC_PARAMETERS", deviceId=U32, hClientShare=HANDLE, hTargetClient=HANDLE, hTargetDevice=HANDLE,
    flags=U32, vaSpaceSize=U64, vaStartInternal=U64, vaLimitInternal=U64, vaMode=U32)
SUBDEVICE = c_struct("NV2080_ALLOC_PARAMETERS", subDeviceId=U32)
CHANNEL_GROUP = c_struct(
    "NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS", hObjectError=HANDLE, hObjectEccError=HANDLE, hVASpace=HANDLE,
    engineType=U32, bIsCallingContextVgpuPlugin=U8)
CONTEXT_SHARE = c_struct("NV_CTXSHARE_ALLOCATION_PARAMETERS", hVASpace=HANDLE, flags=U32, subctxId=U32)
DEBUGGER = c_struct(
    "NV83DE_ALLOC_PARAMETERS", hDebuggerClient_Obsolete=HANDLE, hAppClient=HANDLE, hClass3dObject=HANDLE)
USERMODE = c_struct("NV_HOPPER_USERMODE_A_PARAMS", bBar1Mapping=U8, bPriv=U8)
NOTIFICATION = c_struct("NvNotification", timeStamp=array(U32, 2), info32=U32, info16=U16, status=U16)

# Parameters of controls.
ROUTE_INFO = blob(16, alignment=8)
INFO_ENTRY = c_struct("NV2080_CTRL_GR_INFO", index=U32, data=U32)  # the memory query has the same entries
ID_INFO = c_struct(
    "NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS", gpuId=U32, gpuFlags=U32, deviceInstance=U32,
    subDeviceInstance=U32, sliStatus=U32, boardId=U32, gpuInstance=U32, numaId=I32)
CLASS_LIST = c_struct("NV0080_CTRL_GPU_GET_CLASSLIST_PARAMS", numClasses=U32, classList=POINTER)
ARCH_INFO = c_struct(
    "NV2080_CTRL_MC_GET_ARCH_INFO_PARAMS", architecture=U32, implementation=U32, revision=U32, subRevision=U8)
GR_INFO = c_struct(
    "NV2080_CTRL_GR_GET_INFO_PARAMS", grInfoListSize=U32, grInfoList=POINTER, grRouteInfo=ROUTE_INFO)
TPC_MASK = c_struct("NV2080_CTRL_GR_GET_TPC_MASK_PARAMS", grRouteInfo=ROUTE_INFO, gpcId=U32, tpcMask=U32)
GID_INFO = c_struct("NV2080_CTRL_GPU_GET_GID_INFO_PARAMS", index=U32, flags=U32, length=U32, data=blob(256))
SUBMIT_TOKEN = c_struct("NVC36F_CTRL_CMD_GPFIFO_GET_WORK_SUBMIT_TOKEN_PARAMS", workSubmitToken=U32)
PERF_BOOST = c_struct("NV2080_CTRL_PERF_BOOST_PARAMS", flags=U32, duration=U32)
PREEMPTION_MODE = c_struct(
    "NV2080_CTRL_GR_SET_CTXSW_PREEMPTION_MODE_PARAMS", flags=U32, hChannel=HANDLE, gfxpPreemptMode=U32,
    cilpPreemptMode=U32, grRouteInfo=ROUTE_INFO)
COPY_ENGINE_CAPS = c_struct("NV2080_CTRL_CE_GET_CAPS_V2_PARAMS", ceEngineType=U32, capsTbl=blob(2))
CHANNEL_FAULT = c_struct(
    "NV906F_CTRL_GET_MMU_FAULT_INFO_PARAMS", addrHi=U32, addrLo=U32, faultType=U32, faultString=blob(32),
    shaderProgramVA=array(U64, 7))
EXCEPTION_MASK = c_struct("NV83DE_CTRL_DEBUG_SET_EXCEPTION_MASK_PARAMS", exceptionMask=U32)
SMS_PER_READ = 100
SM_ERROR = c_struct(
    "NV83DE_SM_ERROR_STATE_REGISTERS", hwwGlobalEsr=U32, hwwWarpEsr=U32, hwwWarpEsrPc=U32,
    hwwGlobalEsrReportMask=U32, hwwWarpEsrReportMask=U32, hwwEsrAddr=U64, hwwWarpEsrPc64=U64, hwwCgaEsr=U32,
    hwwCgaEsrReportMask=U32)
MMU_FAULT_FLAG = c_struct("NV83DE_MMU_FAULT_INFO", valid=U8, faultInfo=U32)
SM_ERRORS = c_struct(
    "NV83DE_CTRL_DEBUG_READ_ALL_SM_ERROR_STATES_PARAMS", hTargetChannel=HANDLE, numSMsToRead=U32,
    smErrorStateArray=array(SM_ERROR, SMS_PER_READ), mmuFaultInfo=U32, mmuFault=MMU_FAULT_FLAG,
    startingSM=U32)
MMU_FAULT = c_struct(
    "NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_ENTRY", faultAddress=U64, faultType=U32, accessType=U32)
MMU_FAULTS = c_struct(
    "NV83DE_CTRL_DEBUG_READ_MMU_FAULT_INFO_PARAMS", mmuFaultInfoList=array(MMU_FAULT, 4), count=U32)

# Arguments of /dev/nvidia-uvm.
UVM_INITIALIZE = c_struct("UVM_INITIALIZE_PARAMS", flags=U64, rmStatus=U32)
UVM_MM_INITIALIZE = c_struct("UVM_MM_INITIALIZE_PARAMS", uvmFd=I32, rmStatus=U32)
UVM_REGISTER_GPU = c_struct(
    "UVM_REGISTER_GPU_PARAMS", gpu_uuid=UUID, numaEnabled=U8, numaNodeId=I32, rmCtrlFd=I32, hClient=HANDLE,
    hSmcPartRef=HANDLE, rmStatus=U32)
UVM_UNREGISTER_GPU = c_struct("UVM_UNREGISTER_GPU_PARAMS", gpu_uuid=UUID, rmStatus=U32)
UVM_REGISTER_SPACE = c_struct(
    "UVM_REGISTER_GPU_VASPACE_PARAMS", gpuUuid=UUID, rmCtrlFd=I32, hClient=HANDLE, hVaSpace=HANDLE,
    rmStatus=U32)
UVM_UNREGISTER_SPACE = c_struct("UVM_UNREGISTER_GPU_VASPACE_PARAMS", gpuUuid=UUID, rmStatus=U32)
UVM_REGISTER_CHANNEL = c_struct(
    "UVM_REGISTER_CHANNEL_PARAMS", gpuUuid=UUID, rmCtrlFd=I32, hClient=HANDLE, hChannel=HANDLE, base=U64,
    length=U64, rmStatus=U32)
UVM_CREATE_RANGE = c_struct("UVM_CREATE_EXTERNAL_RANGE_PARAMS", base=U64, length=U64, rmStatus=U32)
UVM_MAPPING_ATTRIBUTES = c_struct(
    "UvmGpuMappingAttributes", gpuUuid=UUID, gpuMappingType=U32, gpuCachingType=U32, gpuFormatType=U32,
    gpuElementBits=U32, gpuCompressionType=U32)


class Layouts:
    """The structures that have changed, as one release has them."""

    def __init__(self, release: Release) -> None:
        def since(first: Release, kind: CType) -> CType | None:
            return kind if release >= first else None

        def before(first_without: Release, kind: CType) -> CType | None:
            return kind if release < first_without else None

        descriptor = blob(24, alignment=8)
        self.name = c_struct(
            "NV2080_CTRL_GPU_GET_NAME_STRING_PARAMS", gpuNameStringFlags=U32,
            gpuNameString=blob(64 if release >= (595,) else 128))
        queries = 128 if release >= (580,) else 57 if release >= (560,) else 55 if release >= (545,) else 54
        self.memory_info = c_struct(
            "NV2080_CTRL_FB_GET_INFO_V2_PARAMS", fbInfoListSize=U32, fbInfoList=array(INFO_ENTRY, queries))
        self.address_space = c_struct(
            "NV_VASPACE_ALLOCATION_PARAMETERS", index=U32, flags=U32, vaSize=U64, vaStartInternal=U64,
            vaLimitInternal=U64, bigPageSize=U32, vaBase=U64, pasid=since((580,), U32))
        self.memory = c_struct(
            "NV_MEMORY_ALLOCATION_PARAMS", owner=U32, type=U32, flags=U32, width=U32, height=U32, pitch=I32,
            attr=U32, attr2=U32, format=U32, comprCovg=U32, zcullCovg=U32, rangeLo=U64, rangeHi=U64, size=U64,
            alignment=U64, offset=U64, limit=U64, address=POINTER, ctagOffset=U32, hVASpace=HANDLE,
            internalflags=U32, tag=U32, numaNode=since((545,), I32))
        self.channel = c_struct(
            "NV_CHANNEL_ALLOC_PARAMS", hObjectError=HANDLE, hObjectBuffer=HANDLE, gpFifoOffset=U64,
            gpFifoEntries=U32, flags=U32, hContextShare=HANDLE, hVASpace=HANDLE,
            hHandleVASpace=since((610,), HANDLE), hUserdMemory=array(HANDLE, 8), userdOffset=array(U64, 8),
            engineType=U32, cid=U32, subDeviceId=U32, hObjectEccError=HANDLE, instanceMem=descriptor,
            userdMem=descriptor, ramfcMem=descriptor, mthdbufMem=descriptor, hPhysChannelGroup=HANDLE,
            internalFlags=U32, errorNotifierMem=descriptor, eccErrorNotifierMem=descriptor, ProcessID=U32,
            SubProcessID=U32, encryptIv=array(U32, 3), decryptIv=array(U32, 3), hmacNonce=array(U32, 8),
            tpcConfigID=since((570,), U32))
        self.schedule = c_struct(
            "NVA06C_CTRL_GPFIFO_SCHEDULE_PARAMS", bEnable=U8, bSkipSubmit=U8, bSkipEnable=since((575,), U8))
        gpus = 256 if release >= (550, 40, 53) else 32  # the one change within a branch: 550.40.07 has 32
        self.uvm_map = c_struct(
            "UVM_MAP_EXTERNAL_ALLOCATION_PARAMS", base=U64, length=U64, offset=U64,
            perGpuAttributes=array(UVM_MAPPING_ATTRIBUTES, gpus), gpuAttributesCount=U64, rmCtrlFd=I32,
            hClient=HANDLE, hMemory=HANDLE, rmStatus=U32)
        self.uvm_free = c_struct("UVM_FREE_PARAMS", base=U64, length=before((590,), U64), rmStatus=U32)
        self.uvm_unregister_channel = c_struct(
            "UVM_UNREGISTER_CHANNEL_PARAMS", gpuUuid=before((590,), UUID), hClient=HANDLE, hChannel=HANDLE,
            rmStatus=U32)
# fmt: on


def branch_layouts(branch: int) -> Layouts:
    """The layouts of a branch's last release."""
    return Layouts((branch, 9999))
