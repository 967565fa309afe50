// A list of sync points that holds a reference to the timeline of each.
#pragma once

#include <cstddef>
#include <vector>

namespace cudamem {

template <class Timeline>
void release_timeline(Timeline* timeline) {
  if (timeline && !timeline->immortal && timeline->references.fetch_sub(1) == 1)
    timeline->destroy(timeline);
}

template <class Point>
class SyncList {
 public:
  SyncList() = default;
  SyncList(SyncList&&) = default;
  SyncList& operator=(SyncList&& other) {
    swap(other);
    return *this;
  }
  ~SyncList() { clear(); }

  bool empty() const { return points_.empty(); }
  size_t size() const { return points_.size(); }
  Point* begin() { return points_.data(); }
  Point* end() { return points_.data() + points_.size(); }
  Point& back() { return points_.back(); }
  Point& operator[](size_t index) { return points_[index]; }
  void swap(SyncList& other) { points_.swap(other.points_); }

  // Takes over the caller's reference.
  void adopt(Point point) { points_.push_back(point); }

  void erase(size_t index) {
    release_timeline(points_[index].timeline);
    points_.erase(points_.begin() + index);
  }

  void clear() {
    for (Point& point : points_) release_timeline(point.timeline);
    points_.clear();
  }

 private:
  std::vector<Point> points_;
};

}  // namespace cudamem
