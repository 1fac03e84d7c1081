//! Radix trees, by arithmetic alone.

use std::ops::Range;

/// A balanced tree over the nodes `0..size`, rooted at 0, in which a node has at most `radix` children.
///
/// Nodes are numbered in pre-order, so every subtree is a contiguous range that starts with its root:
/// a node's own contribution followed by its children's is already in node order.
///
/// ```text
///        0            size 8, radix 2
///     1     5
///    2 4   6 7
///    3
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tree {
    size: u32,
    radix: u32,
}

impl Tree {
    /// The tree of `size` nodes.
    ///
    /// # Panics
    /// If `radix` is below 2.
    pub fn new(size: u32, radix: u32) -> Self {
        assert!(radix >= 2, "a tree's radix is at least 2, not {radix}");
        Self { size, radix }
    }

    /// The number of nodes.
    pub fn size(self) -> u32 {
        self.size
    }

    /// The node above `node`; `None` for the root.
    ///
    /// # Panics
    /// If `node` is not in the tree.
    pub fn parent(self, node: u32) -> Option<u32> {
        self.descend(node).0
    }

    /// The nodes directly below `node`, in ascending order.
    ///
    /// # Panics
    /// If `node` is not in the tree.
    pub fn children(self, node: u32) -> impl ExactSizeIterator<Item = u32> + DoubleEndedIterator + Clone {
        self.branches(self.subtree(node)).map(|branch| branch.start)
    }

    /// `node` and everything below it.
    ///
    /// # Panics
    /// If `node` is not in the tree.
    pub fn subtree(self, node: u32) -> Range<u32> {
        self.descend(node).1
    }

    /// Walks down from the root, and returns the parent and the subtree of `node`.
    fn descend(self, node: u32) -> (Option<u32>, Range<u32>) {
        assert!(node < self.size, "node {node} is not in a tree of {}", self.size);
        let (mut parent, mut subtree) = (None, 0..self.size);
        while let Some(branch) = self.branches(subtree.clone()).find(|branch| branch.contains(&node)) {
            (parent, subtree) = (Some(subtree.start), branch);
        }
        (parent, subtree)
    }

    /// Splits the nodes below a subtree's root evenly, the larger branches first.
    fn branches(
        self,
        subtree: Range<u32>,
    ) -> impl ExactSizeIterator<Item = Range<u32>> + DoubleEndedIterator + Clone {
        let first = subtree.start + 1;
        let below = subtree.end - first;
        let start = move |index: u32| first + index * (below / self.radix) + index.min(below % self.radix);
        (0..below.min(self.radix)).map(move |index| start(index)..start(index + 1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visit(tree: Tree, node: u32, radix: u32, order: &mut Vec<u32>) {
        order.push(node);
        assert!(tree.children(node).len() <= radix as usize);
        for child in tree.children(node) {
            assert_eq!(tree.parent(child), Some(node));
            visit(tree, child, radix, order);
        }
        assert_eq!(tree.subtree(node), node..order.len() as u32);
    }

    #[test]
    fn a_walk_meets_every_node_in_order_and_each_subtree_is_a_range() {
        for (size, radix) in (1..70).flat_map(|size| [2, 3, 8, 64].map(|radix| (size, radix))) {
            let (tree, mut order) = (Tree::new(size, radix), Vec::new());
            assert_eq!(tree.parent(0), None);
            visit(tree, 0, radix, &mut order);
            assert!(order.into_iter().eq(0..size));
        }
    }

    #[test]
    fn depth_is_logarithmic() {
        let tree = Tree::new(100_000, 8);
        let depth = |node| std::iter::successors(tree.parent(node), |&above| tree.parent(above)).count();
        assert_eq!((0..100_000).step_by(7).map(depth).max(), Some(6));
    }

    #[test]
    fn the_largest_tree_does_not_overflow() {
        assert_eq!(Tree::new(u32::MAX, 2).subtree(u32::MAX - 1), u32::MAX - 1..u32::MAX);
    }
}
