// SPDX-License-Identifier: Apache-2.0
pragma solidity 0.8.39;

import {Federation as F} from "../Federation.sol";
import {Harness} from "./Harness.sol";

contract ReplacingTest is Harness {
    uint256 private constant KEY_NEW = 4;

    address private leaving = VM.addr(KEY_LOW);
    address private joining = VM.addr(KEY_NEW);

    function setUp() external {
        _begin(9);
    }

    function testEveryMajorityApprovesAndNoMinorityDoes(uint8 chosen) external {
        uint256 count = 0;
        for (uint256 key = 1; key < 4; ++key) {
            if ((chosen >> key) & 1 == 0) continue;
            VM.expectEmit();
            emit F.Approved(VM.addr(key), leaving, joining);
            _approve(key, leaving, joining);
            _approve(key, leaving, joining);
            ++count;
        }
        if (count < 2) {
            _refused(F.NoQuorum.selector, abi.encode(count, 2));
        } else {
            VM.expectEmit();
            emit F.ReplacementQueued(leaving, joining, "age1");
        }
        fed.replace(leaving, joining, "age1");
    }

    function testAnApprovalIsForOnePair() external {
        _approve(KEY_HIGH, leaving, joining);
        _approve(KEY_MIDDLE, leaving, D);
        _approve(KEY_LOW, VM.addr(KEY_HIGH), joining);
        _refused(F.NoQuorum.selector, abi.encode(1, 2));
        fed.replace(leaving, joining, "age1");
    }

    function testBadApprovalsAreRefused() external {
        _refused(F.NotAggregator.selector, abi.encode(this));
        fed.approve(leaving, joining);
        _refused(F.NotAggregator.selector, abi.encode(D));
        _approve(KEY_HIGH, D, joining);
        address[3] memory unfit = [address(0), leaving, VM.addr(KEY_HIGH)];
        for (uint256 i; i < unfit.length; ++i) {
            _refused(F.BadReplacement.selector, abi.encode(leaving, unfit[i]));
            _approve(KEY_HIGH, leaving, unfit[i]);
        }
    }

    function testAReaderIsNeitherEmptyNorLong() external {
        _agree(leaving, joining);
        _refused(F.BadLength.selector, abi.encode(0));
        fed.replace(leaving, joining, "");
        _refused(F.BadLength.selector, abi.encode(129));
        fed.replace(leaving, joining, string(new bytes(129)));
        fed.replace(leaving, joining, string(new bytes(128)));
    }

    function testInSetupItTakesEffectAtOnce() external {
        _deploy(9);
        _agree(leaving, joining);
        VM.expectEmit();
        emit F.ReplacementQueued(leaving, joining, "age1");
        VM.expectEmit();
        emit F.Replaced(leaving, joining, "age1");
        fed.replace(leaving, joining, "age1");
        VM.assertEq(abi.encode(fed.isAggregator(leaving), fed.isAggregator(joining)), abi.encode(false, true), "seats");
    }

    function testTheOldAggregatorSignsOutItsRoundAndNoMore() external {
        _queue(leaving, joining);
        _submitAll(1);
        _rejects(1, KEY_NEW);
        bytes[] memory signatures = _quorum(_result(1));
        VM.expectEmit();
        emit F.Replaced(leaving, joining, "age1");
        VM.expectEmit();
        emit F.RoundOpened(2, uint40(block.timestamp + DEADLINE_S));
        fed.finalize(_result(1), signatures);

        _submitAll(2);
        _rejects(2, KEY_LOW);
        _refused(F.NotAggregator.selector, abi.encode(leaving));
        _approve(KEY_LOW, joining, leaving);
        _refused(F.NotAggregator.selector, abi.encode(leaving));
        VM.prank(leaving);
        fed.vote(_result(2), "signature");
        fed.finalize(_result(2), _signedWith(2, KEY_NEW));
        _isAt(F.Phase.Open, 3);
    }

    function testOneAtATimeAndApprovalsGivenMeanwhileLapse() external {
        _queue(leaving, joining);
        address other = VM.addr(KEY_HIGH);
        _agree(other, D);
        _refused(F.ReplacementPending.selector, abi.encode(leaving, joining));
        fed.replace(other, D, "age1");
        _submitAll(1);
        _finalize(_result(1));
        _refused(F.NoQuorum.selector, abi.encode(0, 2));
        fed.replace(other, D, "age1");
        _queue(other, D);
    }

    function testApprovalsDoNotReviveWhenTheSameAggregatorsReturn() external {
        _deploy(9);
        _queue(leaving, joining);
        _queue(joining, leaving);
        _refused(F.NoQuorum.selector, abi.encode(0, 2));
        fed.replace(leaving, joining, "age1");
    }

    function _agree(address from, address to) private {
        _approve(KEY_MIDDLE, from, to);
        _approve(KEY_HIGH, from, to);
    }

    function _queue(address from, address to) private {
        _agree(from, to);
        fed.replace(from, to, "age1");
    }

    function _rejects(uint32 round, uint256 key) private {
        bytes[] memory signatures = _signedWith(round, key);
        _refused(F.NotAggregator.selector, abi.encode(VM.addr(key)));
        fed.finalize(_result(round), signatures);
    }

    function _signedWith(uint32 round, uint256 key) private view returns (bytes[] memory) {
        return _signedBy(key, KEY_MIDDLE, _result(round));
    }
}
