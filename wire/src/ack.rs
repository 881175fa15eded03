//! Core64 StandaloneAck (Gen-Z 1.1).

use crate::codec::{BodyReader, BodyWriter};
use crate::format::section::{get, pack};
use crate::format::table::ACK_LEAD;
use crate::{Class, Header, Operation, Packet, Result};

/// An answer that carries no data. `rnr_qd` and `rs` are sent as 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ack {
    /// The common header.
    pub header: Header,
    /// One of [`reason`].
    pub reason: u8,
    /// `nexthdr`, where this project names the request more fully than `tag` can.
    pub next: Option<[u8; 16]>,
}

impl Ack {
    /// Reads one, without checking its `ecrc`.
    #[inline]
    pub fn parse(packet: Packet<'_>) -> Result<Self> {
        let reader = BodyReader::new(packet, Class::Ack)?;
        reader.end()?;
        let reason = get!(ACK_LEAD, reader.lead, "reason") as u8;
        Ok(Self { header: packet.header(), reason, next: reader.next.copied() })
    }

    /// Writes it at the start of `space`, and gives its length. See [encoding](crate#encoding).
    #[inline]
    pub fn encode(&self, space: &mut [u8]) -> usize {
        let lead = pack!(ACK_LEAD, "reason" = self.reason);
        BodyWriter::new(space, &self.header).finish(Operation::ACK, lead, self.next.as_ref(), [0])
    }
}

/// The reasons that an acknowledgment gives.
pub mod reason {
    /// Gen-Z's name for a reason, if it has one.
    pub fn name(reason: u8) -> Option<&'static str> {
        NAMES.iter().find(|known| known.0 == reason).map(|known| known.1)
    }

    macro_rules! reasons {
        ($($constant:ident = $code:literal $name:literal,)+) => {
            $(#[doc = concat!($name, ".")] pub const $constant: u8 = $code;)+
            const NAMES: &[(u8, &str)] = &[$(($code, $name)),+];
        };
    }

    reasons! {
        NO_ERROR = 0x00 "NoError",
        UNEXPECTED_PKT = 0x01 "UnexpectedPkt",
        UNSUPPORTED_REQ = 0x02 "UnsupportedReq",
        MALFORMED_PKT = 0x03 "MalformedPkt",
        PKT_EXE_NON_FATAL = 0x04 "PktExeNonFatal",
        PKT_EXE_FATAL = 0x05 "PktExeFatal",
        INV_ACC_KEY = 0x06 "InvAccKey",
        INV_ACC_PERM = 0x07 "InvAccPerm",
        COMP_CONTAIN = 0x08 "CompContain",
        PKT_EXE_ABORT = 0x09 "PktExeAbort",
        RESP_NOT_READY_0 = 0x0a "RespNotReady0",
        RESP_NOT_READY_1 = 0x0b "RespNotReady1",
        DATA_CORR_WARN = 0x0c "DataCorrWarn",
        DATA_UNCORR_ERR = 0x0d "DataUncorrErr",
        POISON_DATA_DET = 0x0e "PoisonDataDet",
        POISON_DATA_FAIL = 0x0f "PoisonDataFail",
        IN_PROGRESS_SE = 0x10 "InProgressSE",
        FATAL_MEDIA_CONTAIN = 0x11 "FatalMediaContain",
        EMERG_PWR_REDUCT = 0x12 "EmergPwrReduct",
        INSUFFICIENT_SPACE = 0x13 "InsufficientSpace",
        ABORT_TRANSITION = 0x14 "AbortTransition",
        UNSUP_SERV_ADDR_RES = 0x15 "UnsupServAddrRes",
        INSUFFICIENT_RESP_RES = 0x16 "InsufficientRespRes",
        EXCLUSIVE_GRANTED = 0x17 "ExclusiveGranted",
        UNABLE_GRANT_EXCL_SHARE = 0x18 "UnableGrantExclShare",
        WAKE_FAILURE = 0x19 "WakeFailure",
        SOD_TRANS_ERR = 0x1a "SODTransErr",
        INVALID_CAPABILITIES = 0x1b "InvalidCapabilities",
        PRIM_BACKUP_OP = 0x1c "PrimBackupOp",
        COMP_PWR_OFF_TRANS = 0x1d "CompPwrOffTrans",
        NO_ERROR_WRITE_MSG = 0x1e "NoErrorWriteMSG",
        MEDIA_ENDURANCE = 0x1f "MediaEndurance",
        NO_ERROR_HOME_AGENT = 0x20 "NoErrorHomeAgent",
        PERS_FLUSH_UPDATE_FAIL = 0x21 "PersFlushUpdateFail",
        MAX_REQ_PKT_RETRANS = 0x22 "MaxReqPktRetrans",
        T10_DIPI = 0x23 "T10DIPI",
        BUFFER_AEAD_FAIL = 0x24 "BufferAEADFail",
        SEC_SESSION_FAIL = 0x25 "SecSessionFail",
        SECURITY_ERR = 0x26 "SecurityErr",
        NO_ERROR_ENQUEUE = 0x27 "NoErrorEnqueue",
        SEC_ENCRYPT_KEY_FAIL = 0x28 "SecEncryptKeyFail",
        NO_ERROR_WRITE_MSG_COMPL = 0x29 "NoErrorWriteMSGCompl",
        RESP_ACC_REQ = 0x2a "RespAccReq",
    }
}
