// An intrusive index of free extents, ordered by (size, address). It never allocates.
//
// Sizes fall into bins, eight to a power of two, and a bitmap finds the next bin in use. Most
// bins hold one or two extents; each is a treap so that a crowded one stays logarithmic. The
// order is total, so an answer depends on what is free and never on how it came to be free.
#pragma once

#include <cstdint>

namespace cudamem {

// Node needs: uint64_t address, size; Node *left, *right, *parent.
template <class Node>
class ExtentIndex {
 public:
  bool empty() const { return words_ == 0; }

  void insert(Node* node) {
    const unsigned bin = bin_of(node->size);
    Node** link = &roots_[bin];
    Node* parent = nullptr;
    while (*link) {
      parent = *link;
      link = before(node, parent) ? &parent->left : &parent->right;
    }
    node->left = node->right = nullptr;
    node->parent = parent;
    *link = node;
    while (node->parent && rank(node) > rank(node->parent)) lift(node, bin);
    bits_[bin / 64] |= uint64_t{1} << bin % 64;
    words_ |= 1u << bin / 64;
  }

  void erase(Node* node) {
    const unsigned bin = bin_of(node->size);
    while (node->left && node->right)
      lift(rank(node->left) > rank(node->right) ? node->left : node->right, bin);
    Node* child = node->left ? node->left : node->right;
    if (child) child->parent = node->parent;
    *link_to(node, bin) = child;
    if (!roots_[bin] && !(bits_[bin / 64] &= ~(uint64_t{1} << bin % 64)))
      words_ &= ~(1u << bin / 64);
  }

  // Changes an indexed extent. One that has its bin to itself, and stays there, need not move.
  void resize(Node* node, uint64_t address, uint64_t size) {
    const bool stays =
        !node->parent && !node->left && !node->right && bin_of(size) == bin_of(node->size);
    if (!stays) erase(node);
    node->address = address;
    node->size = size;
    if (!stays) insert(node);
  }

  // The smallest extent of at least `size` bytes, lowest address first; null if there is none.
  Node* best_fit(uint64_t size) const {
    const unsigned bin = bin_of(size);
    Node* best = nullptr;
    for (Node* node = roots_[bin]; node;) {
      const bool fits = node->size >= size;
      if (fits) best = node;
      node = fits ? node->left : node->right;
    }
    return best ? best : first_above(bin);
  }

  // The extent that follows `node` in order.
  Node* after(Node* node) const {
    if (node->right) return leftmost(node->right);
    for (Node* up = node; up->parent; up = up->parent)
      if (up->parent->left == up) return up->parent;
    return first_above(bin_of(node->size));
  }

 private:
  static constexpr unsigned kWords = 8;

  static unsigned bin_of(uint64_t size) {
    const unsigned shift = 60 - __builtin_clzll(size | 8);
    return shift * 8 + (size >> shift);
  }

  static bool before(const Node* a, const Node* b) {
    return a->size != b->size ? a->size < b->size : a->address < b->address;
  }

  // A hash of the address stands in for the treap's random priority.
  static uint64_t rank(const Node* node) {
    const uint64_t mixed = node->address * 0x9E3779B97F4A7C15u;
    return (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93u;
  }

  static Node* leftmost(Node* node) {
    while (node->left) node = node->left;
    return node;
  }

  Node* first_above(unsigned bin) const {
    unsigned word = bin / 64;
    uint64_t bits = bits_[word] & (~uint64_t{1} << bin % 64);
    if (!bits) {
      const unsigned words = words_ & (~1u << word);
      if (!words) return nullptr;
      word = __builtin_ctz(words);
      bits = bits_[word];
    }
    return leftmost(roots_[word * 64 + __builtin_ctzll(bits)]);
  }

  Node** link_to(Node* node, unsigned bin) {
    if (!node->parent) return &roots_[bin];
    return node->parent->left == node ? &node->parent->left : &node->parent->right;
  }

  // Rotates `node` above its parent.
  void lift(Node* node, unsigned bin) {
    Node* parent = node->parent;
    *link_to(parent, bin) = node;
    const bool from_left = parent->left == node;
    Node*& inner = from_left ? node->right : node->left;
    (from_left ? parent->left : parent->right) = inner;
    if (inner) inner->parent = parent;
    inner = parent;
    node->parent = parent->parent;
    parent->parent = node;
  }

  unsigned words_ = 0;
  uint64_t bits_[kWords] = {};
  Node* roots_[kWords * 64] = {};
};

}  // namespace cudamem
