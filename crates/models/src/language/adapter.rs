//! From the factors that PEFT saved to updates of one model's tensors, however those are stacked and ordered.

use std::{ops::Range, sync::Arc};

use antiphon_graph::{Adapter, Pairing, Sharing, Update};
use antiphon_weights::{Checkpoint, Tensor};

use super::{
    Config, EMBEDDING, HEAD,
    folder::NESTED_PREFIX,
    peft::{Factors, Lora},
};
use crate::{
    Error,
    blocks::{DeltaNet, Experts, FeedForward, Projection},
};

/// For each stored row or column, the one that it is in the original model.
type Order = Arc<[usize]>;

/// The rows of a model's tensor that one pair of factors changes.
struct Site {
    tensor: String,
    rows: Range<usize>,
    /// Rows of the second factor.
    outputs: Order,
    inputs: Order,
    /// Which of the experts that the factors are stacked for.
    expert: usize,
}

/// What a pair of factors must look like, and where it applies.
struct Target {
    /// What the config's patterns are matched with.
    path: String,
    outputs: usize,
    inputs: usize,
    experts: usize,
    sites: Vec<Site>,
}

pub(super) fn fit(lora: &Lora, config: &Config, checkpoint: &Checkpoint) -> Result<Adapter, Error> {
    let mut updates = Vec::new();
    for (path, factors) in &lora.factors {
        let target = target(path, factors, config, checkpoint)
            .ok_or_else(|| lora.error(format!("it adapts {path:?}, which is not a linear layer of this model")))?;
        let (rank, scale) = lora.rank_and_scale(&target.path);
        let stacked = rank.saturating_mul(target.experts);
        let (found, expected) =
            ([factors.down.shape(), factors.up.shape()], [[stacked, target.inputs], [target.outputs, stacked]]);
        if rank == 0 || found != expected {
            return Err(lora.error(format!(
                "its factors for {path:?} have the shapes {found:?}, but this model and rank {rank} need {expected:?}"
            )));
        }
        updates.extend(target.sites.into_iter().map(|site| update(site, factors, rank, scale)));
    }
    if let Some(copy) = &lora.head_copy {
        let head = checkpoint.get(&format!("{}.weight", config.head), &[config.vocabulary, config.width])?;
        if !is_same_but_for_rounding(copy, &head) {
            return Err(lora.error("it replaces the weight of lm_head, which is not supported"));
        }
    }
    Ok(updates.into_iter().collect())
}

/// Stacked factors have expert e's rank i in row `e * rank + i` of the first, and column `i * experts + e` of the
/// second.
fn update(site: Site, factors: &Factors, rank: usize, scale: f32) -> Update {
    let Site { tensor, rows, outputs, inputs, expert } = site;
    let (down, up) = (factors.down.clone(), factors.up.clone());
    let experts = up.row_len() / rank;
    let down = Tensor::from_rows(factors.down.name(), &[rank, inputs.len()], move |row, out| {
        let mut original = vec![0.0; out.len()];
        down.read((expert * rank + row) * out.len(), &mut original);
        out.iter_mut().zip(&*inputs).for_each(|(value, &column)| *value = original[column]);
    });
    let up = Tensor::from_rows(factors.up.name(), &[rows.len(), rank], move |row, out| {
        for (index, value) in out.iter_mut().enumerate() {
            up.read((outputs[row] * rank + index) * experts + expert, std::slice::from_mut(value));
            *value *= scale;
        }
    });
    Update { target: tensor, rows, down, up }
}

fn target(path: &str, factors: &Factors, config: &Config, checkpoint: &Checkpoint) -> Option<Target> {
    let module = path.strip_prefix(NESTED_PREFIX).map_or_else(|| path.into(), |rest| format!("model.{rest}"));
    if let (Some((mlp, rest)), FeedForward::Experts(experts)) =
        (module.split_once(".experts"), &config.decoder.feed_forward)
    {
        checkpoint.requested_shape(&format!("{mlp}.gate.weight"))?;
        return expert_target(path, mlp, rest, factors, experts, config.width);
    }
    let tensor = match module.as_str() {
        EMBEDDING => return None,
        HEAD => format!("{}.weight", config.head),
        _ => format!("{module}.weight"),
    };
    let [outputs, inputs] = checkpoint.requested_shape(&tensor)?[..] else { return None };
    let (rows, columns) = stored_orders(module.rsplit('.').next()?, outputs, inputs, config);
    let site = Site { tensor, rows: 0..outputs, outputs: rows, inputs: columns, expert: 0 };
    Some(Target { path: path.into(), outputs, inputs, experts: 1, sites: vec![site] })
}

/// `rest` is what follows `{mlp}.experts` in the module's path.
fn expert_target(path: &str, mlp: &str, rest: &str, factors: &Factors, all: &Experts, width: usize) -> Option<Target> {
    // PEFT wraps the module once for each stacked tensor, and only the shapes tell which wrapper has which.
    let is_stacked = matches!(rest, "" | ".base_layer");
    let (projections, experts, path) = if is_stacked {
        let is_down = [factors.up.shape()[0], factors.down.row_len()] == all.shape(Projection::Down, width);
        let (projections, name) = match is_down {
            true => (vec![Projection::Down], "down_proj"),
            false => (vec![Projection::Gate, Projection::Up], "gate_up_proj"),
        };
        (projections, 0..all.count, format!("{}.{name}", path.strip_suffix(rest)?))
    } else {
        let (expert, name) = rest.strip_prefix('.')?.split_once('.')?;
        let expert = expert.parse().ok().filter(|&expert| expert < all.count)?;
        let projection = Projection::ALL.into_iter().find(|projection| projection.name() == name)?;
        (vec![projection], expert..expert + 1, path.into())
    };
    let [outputs, inputs] = all.shape(projections[0], width);
    let (mut sites, columns): (_, Order) = (Vec::new(), (0..inputs).collect());
    for (index, &projection) in projections.iter().enumerate() {
        let order: Order = (index * outputs..(index + 1) * outputs).collect();
        sites.extend(experts.clone().map(|expert| {
            let place = all.place(projection, expert, width);
            let (tensor, expert) = (format!("{mlp}.experts.{}", place.tensor), expert - experts.start);
            Site { tensor, rows: place.rows, outputs: order.clone(), inputs: columns.clone(), expert }
        }));
    }
    Some(Target { path, outputs: projections.len() * outputs, inputs, experts: experts.len(), sites })
}

/// The orders of a projection's rows and columns, which GGUF files change.
fn stored_orders(projection: &str, outputs: usize, inputs: usize, config: &Config) -> (Order, Order) {
    let (attention, mut rows, mut columns) =
        (&config.decoder.attention.spec, Vec::from_iter(0..outputs), Vec::from_iter(0..inputs));
    if matches!(projection, "q_proj" | "k_proj")
        && attention.rope.as_ref().is_some_and(|rope| rope.pairing == Pairing::Adjacent)
    {
        rows.chunks_mut(attention.heads.dim).for_each(|head| transpose(head, 2, 1));
    }
    if let Some(DeltaNet { spec, .. }) = config.decoder.delta_net().filter(|delta| delta.spec.sharing == Sharing::Tiled)
    {
        let values = spec.value_heads * spec.value_dim;
        match projection {
            "in_proj_qkv" | "in_proj_z" => transpose(&mut rows[outputs - values..], spec.key_heads, spec.value_dim),
            "in_proj_a" | "in_proj_b" => transpose(&mut rows, spec.key_heads, 1),
            "out_proj" => transpose(&mut columns, spec.key_heads, spec.value_dim),
            _ => {}
        }
    }
    (rows.into(), columns.into())
}

/// Takes `order` as `groups` runs of items of `len` indices, and deals out the first item of each, then the second.
fn transpose(order: &mut [usize], groups: usize, len: usize) {
    let (original, items) = (order.to_vec(), order.len() / groups / len);
    for (at, item) in order.chunks_mut(len).enumerate() {
        item.copy_from_slice(&original[(at % groups * items + at / groups) * len..][..len]);
    }
}

fn is_same_but_for_rounding(copy: &Tensor, stored: &Tensor) -> bool {
    // Squared and relative. Four bits leave an error of about a tenth, and 16 of under a hundredth.
    let allowed = if stored.coding().is_some() { 0.05 } else { 1e-4 };
    let [mut theirs, mut ours] = [(); 2].map(|()| vec![0.0f32; stored.row_len()]);
    let is_same = |row: usize| {
        copy.read(row * theirs.len(), &mut theirs);
        stored.read(row * ours.len(), &mut ours);
        let error: f32 = theirs.iter().zip(&ours).map(|(a, b)| (a - b) * (a - b)).sum();
        error <= allowed * theirs.iter().map(|a| a * a).sum::<f32>() + 1e-10
    };
    let rows = 0..stored.shape()[0];
    let is_same = copy.shape() == stored.shape() && rows.clone().all(is_same);
    stored.release(rows);
    is_same
}
