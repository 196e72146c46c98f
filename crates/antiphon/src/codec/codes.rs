//! The codes of a recording, and the file that holds them.

use safetensors::{Dtype, SafeTensors, tensor::TensorView};

use crate::Error;

const TENSOR: &str = "codes";

/// The codes of a recording: whole frames, each with a code from the first few codebooks.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Codes {
    values: Vec<u32>,
    codebooks: usize,
}

pub(super) fn count_frames(values: &[u32], codebooks: usize) -> Result<usize, Error> {
    if codebooks == 0 || !values.len().is_multiple_of(codebooks) {
        return Err(Error::Codes(format!("{} codes are not whole frames of {codebooks} codebooks", values.len())));
    }
    Ok(values.len() / codebooks)
}

impl Codes {
    /// `values` go frame by frame.
    pub fn new(values: Vec<u32>, codebooks: usize) -> Result<Self, Error> {
        count_frames(&values, codebooks)?;
        Ok(Self { values, codebooks })
    }

    /// All the codes, frame by frame.
    pub fn values(&self) -> &[u32] {
        &self.values
    }

    /// The codes in a frame.
    pub fn codebooks(&self) -> usize {
        self.codebooks
    }

    /// The number of frames.
    pub fn frames(&self) -> usize {
        self.values.len() / self.codebooks
    }

    /// A safetensors file with one tensor of 64-bit integers, `codes`, of shape [codebooks, frames].
    pub fn to_safetensors(&self) -> Vec<u8> {
        let of_codebook = |codebook| self.values.iter().skip(codebook).step_by(self.codebooks);
        let data: Vec<u8> =
            (0..self.codebooks).flat_map(of_codebook).flat_map(|&code| i64::from(code).to_le_bytes()).collect();
        TensorView::new(Dtype::I64, vec![self.codebooks, self.frames()], &data)
            .and_then(|tensor| safetensors::serialize([(TENSOR, tensor)], None))
            .expect("the data fills the shape")
    }

    /// Reads such a file. Its integers may have any width, and its shape may start with a batch of one.
    pub fn from_safetensors(bytes: &[u8]) -> Result<Self, Error> {
        let file = SafeTensors::deserialize(bytes)
            .map_err(|cause| Error::Codes(format!("it is damaged, or not a safetensors file ({cause})")))?;
        let tensor = file.tensor(TENSOR).map_err(|_| Error::Codes(format!("it has no tensor called {TENSOR}")))?;
        let (&[codebooks, frames] | &[1, codebooks, frames]) = tensor.shape() else {
            return Err(Error::Codes(format!("its codes have shape {:?}, not [codebooks, frames]", tensor.shape())));
        };
        let is_signed = match tensor.dtype() {
            Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => true,
            Dtype::U8 | Dtype::U16 | Dtype::U32 | Dtype::U64 => false,
            other => return Err(Error::Codes(format!("its codes are stored as {other}, not as integers"))),
        };
        let size = tensor.dtype().bitsize() / 8;
        let code = |at: usize| {
            let (frame, codebook) = (at / codebooks, at % codebooks);
            let stored = &tensor.data()[(codebook * frames + frame) * size..][..size];
            let mut widened = [if is_signed && stored[size - 1] >= 0x80 { 0xff } else { 0 }; 16];
            widened[..size].copy_from_slice(stored);
            let code = i128::from_le_bytes(widened);
            u32::try_from(code).map_err(|_| {
                Error::Codes(format!("frame {frame} has the code {code} in codebook {codebook}, which no codec has"))
            })
        };
        Self::new((0..codebooks * frames).map(code).collect::<Result<_, _>>()?, codebooks)
    }
}
